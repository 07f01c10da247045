"""Each way to order two requests clears a race, and what orders nothing does not."""

import _thread
import asyncio
import collections
import logging
import multiprocessing
import multiprocessing.pool
import os
import pickle
import queue
import socket
import threading
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ftsafe
from ftsafe.diagnose.detector import clocks, history
from support import LIMIT, spawn, unordered, wait_until

pytestmark = pytest.mark.every_stack


def handler_of(layer):
    def handle(p=0.25):
        layer.p = p
        return layer(torch.ones(1))

    return handle


@pytest.fixture
def handle(races):
    return handler_of(torch.nn.Dropout().eval())


def test_a_race_is_found_although_the_requests_never_met(races, handle):
    unordered(lambda: handle(0.1), lambda: handle(0.2), lambda: handle(0.3))
    (race,) = races
    assert race["message"] == (
        "One request sets Dropout.p, another makes a call that uses it, and nothing orders the two."
    )
    assert [access["stack"][0]["source"] for access in race["accesses"]] == [
        "layer.p = p",
        "return layer(torch.ones(1))",
    ]


LOCKS = {
    "Lock": lambda: threading.Lock(),
    "RLock": lambda: threading.RLock(),
    "allocate_lock": lambda: _thread.allocate_lock(),
    "Condition": threading.Condition,
    "Semaphore": threading.Semaphore,
    "BoundedSemaphore": threading.BoundedSemaphore,
    "multiprocessing": multiprocessing.Lock,
}


@pytest.mark.parametrize("kind", LOCKS)
def test_a_lock_orders_and_two_locks_do_not(kind, races, handle):
    def entered(lock, p):
        with lock:
            handle(p)

    def by_hand(lock, p):
        assert lock.acquire(timeout=LIMIT)
        handle(p)
        lock.release()

    lock = LOCKS[kind]()
    unordered(lambda: entered(lock, 0.1), lambda: by_hand(lock, 0.2), lambda: entered(lock, 0.3))
    assert races == []
    unordered(lambda: entered(lock, 0.1), lambda: entered(LOCKS[kind](), 0.2))
    assert len(races) == 1


def signals():
    def methods(thing, send, receive, *item):
        return lambda: getattr(thing, send)(*item), getattr(thing, receive)

    work, line, (near, far) = queue.Queue(), collections.deque(), socket.socketpair()
    work.put(0)
    sender, receiver = multiprocessing.Pipe()
    yield "Event", methods(threading.Event(), "set", "wait")
    yield "is_set", methods(threading.Event(), "set", "is_set")
    yield "Queue", methods(queue.Queue(), "put", "get", 0)
    yield "LifoQueue", methods(queue.LifoQueue(), "put_nowait", "get_nowait", 0)
    yield "SimpleQueue", methods(queue.SimpleQueue(), "put", "get", 0)
    yield "Queue.join", (work.task_done, work.join)
    yield "Future", methods(Future(), "set_result", "result", 0)
    yield "Future.done", methods(Future(), "set_result", "done", 0)
    yield "Semaphore", methods(threading.Semaphore(0), "release", "acquire")
    yield "deque", (lambda: line.append(0), lambda: line.popleft())
    yield "Pipe", (lambda: sender.send(0), receiver.recv)
    with near, far:
        yield "socket", (lambda: near.sendall(b"."), lambda: far.recv(1))


def test_a_signal_orders_what_came_before_it_only(races, handle):
    for name, (send, receive) in signals():
        unordered(lambda send=send: (handle(0.1), send()), lambda receive=receive: (receive(), handle(0.2)))
        assert races == [], name
    send, receive = next(signals())[1]
    unordered(lambda: (send(), handle(0.1)), lambda: (receive(), handle(0.2)))
    assert len(races) == 1


def test_a_list_of_spares_orders_those_who_take_the_same_one(races, handle):
    spares, results = [handle], []

    def borrow(p):
        results.append((mine := spares.pop())(p))
        spares.append(mine)

    unordered(lambda: borrow(0.1), lambda: borrow(0.2))
    assert races == []
    unordered(lambda: results.append(handle(0.1)), lambda: results.append(handle(0.2)))
    assert len(races) == 1


def test_a_barrier_and_a_condition_order(races, handle):
    barrier, changed, done = threading.Barrier(2), threading.Condition(), []

    def first():
        handle(0.1)
        barrier.wait(LIMIT)
        with changed:
            assert changed.wait_for(lambda: done, LIMIT)
        handle(0.3)

    def second():
        barrier.wait(LIMIT)
        handle(0.2)
        with changed:
            done.append(True)
            changed.notify()

    assert [job.result(LIMIT) is None for job in (spawn(first), spawn(second))] == [True, True]
    assert races == []


def test_threads_order_by_starting_and_ending(races, handle):
    class Worker(threading.Thread):
        def run(self):
            handle(0.4)

    for thread in threading.Thread(target=handle), threading.Timer(0, handle), Worker():
        handle(0.1)
        thread.start()
        thread.join(LIMIT)
    (polled := threading.Thread(target=handle)).start()
    wait_until(lambda: not polled.is_alive())
    handle(0.2)
    assert races == []


def test_pools_order_by_submitting_and_waiting(races, handle):
    with ThreadPoolExecutor(3) as pool:
        pool.submit(handle, 0.1).result()
        futures.wait([pool.submit(handle, 0.2)])
        list(futures.as_completed([pool.submit(handle, 0.3)]))
        list(pool.map(handle, [0.4]))
        pool.submit(handle, 0.5)
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(handle, [0.1, 0.2, 0.3]))
    with multiprocessing.pool.ThreadPool(2) as pool:
        pool.apply(handle, [0.1])
        pool.map(handle, [0.2])
    handle(0.6)
    assert races == []


def on_one_worker(*jobs, **options):
    with ThreadPoolExecutor(4, **options) as pool:
        tasks = []
        for job in jobs:
            tasks.append(pool.submit(job))
            wait_until(lambda: pool._idle_semaphore._value)  # to ask the future would order the jobs
        assert len(pool._threads) == 1 and [task.exception() for task in tasks] == [None] * len(jobs)


def test_jobs_that_one_worker_happened_to_run_race_over_what_any_worker_would_reach(races, handle):
    local, spare = threading.local(), [torch.nn.Dropout()]

    def take_one():
        local.layer = spare.pop()

    on_one_worker(lambda: handler_of(local.layer)(0.1), lambda: handler_of(local.layer)(0.2), initializer=take_one)
    assert races == []
    on_one_worker(lambda: handle(0.1), lambda: handle(0.2))
    assert len(races) == 1


def test_asyncio_orders_by_awaiting(races, handle):
    async def under(lock, p):
        async with lock:
            await asyncio.to_thread(handle, p)

    async def on_the_loop(p):
        handle(p)

    async def main():
        lock, loop = asyncio.Lock(), asyncio.get_running_loop()
        await asyncio.gather(*(under(lock, p) for p in (0.1, 0.2, 0.3)))
        await asyncio.gather(on_the_loop(0.4), on_the_loop(0.5))
        await asyncio.to_thread(
            lambda: (handle(0.6), asyncio.run_coroutine_threadsafe(on_the_loop(0.7), loop).result())
        )
        assert races == []
        # A job that ended before the next was submitted would be in order with it. The detector does not follow a pipe.
        reader, writer = os.pipe()
        first = asyncio.to_thread(lambda: (handle(0.1), os.read(reader, 1)))
        await asyncio.gather(first, asyncio.to_thread(lambda: (handle(0.2), os.write(writer, b"."))))
        os.close(reader)
        os.close(writer)

    asyncio.run(main())
    assert len(races) == 1


def test_exclusive_orders_and_shared_does_not(races):
    layer = torch.nn.Dropout().eval()
    handle = handler_of(layer)

    def inside(block, p):
        with block(layer):
            handle(p)

    def plain():
        return layer(torch.ones(1))

    unordered(plain, lambda: inside(ftsafe.exclusive, 0.1), plain, lambda: inside(ftsafe.exclusive, 0.2))
    assert races == []
    unordered(plain, lambda: inside(ftsafe.shared, 0.3))
    assert len(races) == 1


def test_logging_and_printing_order_nothing(races, handle):
    log = logging.getLogger(__name__)
    log.addHandler(handler := logging.StreamHandler())

    def noisy(p):
        log.warning("before")
        handle(p)
        print("after")
        log.warning("after")

    unordered(lambda: noisy(0.1), lambda: noisy(0.2))
    log.removeHandler(handler)
    assert len(races) == 1


def test_the_locks_that_it_hands_out_behave_as_pythons(races):
    lock, again = threading.Lock(), threading.RLock()
    assert isinstance(lock, type(threading.Lock()))
    assert isinstance(lock, _thread.LockType) and "unlocked _thread.lock" in repr(lock)
    assert isinstance(logging.Handler().lock, _thread.RLock)
    with lock as result, again, again:
        assert result is True and lock.locked() and not lock.acquire(False) and not lock.acquire(timeout=0)
    for each in lock, again:
        with pytest.raises(RuntimeError):
            each.release()
        with pytest.raises(TypeError, match="cannot pickle '_thread"):
            pickle.dumps(each)

    class Inbox(queue.SimpleQueue):
        def __init__(self, name):
            self.name = name

    with pytest.raises(queue.Empty):
        Inbox("a").get(timeout=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_has_no_quarrel_with_its_parents_threads(races, handle):
    reader, writer = os.pipe()
    job = spawn(lambda: (handle(0.1), os.write(writer, b".")))
    os.read(reader, 1)
    if not (child := os.fork()):
        try:
            handle(0.2)
        finally:
            os._exit(len(races))
    assert os.waitpid(child, 0)[1] == 0 and job.result(LIMIT)


def test_clocks_stay_short_however_many_threads_come_and_go(races, handle):
    for number in range(4 * clocks.RETIRED_SLOTS):
        thread = threading.Thread(target=handle, args=[number / 1000])
        thread.start()
        thread.join()
        if number == 2 * clocks.RETIRED_SLOTS:
            length = len(clocks.current().clock)
    assert races == [] and len(clocks.current().clock) < length + clocks.RETIRED_SLOTS / 2


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["release", "acquire"]), st.integers(0, 2)), max_size=40))
def test_the_clocks_agree_with_following_every_edge(steps):
    actors, channels = [clocks.Actor("") for _ in range(4)], [clocks.Channel() for _ in range(3)]
    before, passed_on, moments = [set() for _ in actors], [set() for _ in channels], []
    for who, action, where in steps:
        actor = actors[who]
        before[who].add(len(moments))
        moments.append((actor.slot, actor.clock[actor.slot]))
        getattr(actor, action)(channels[where])
        source, target = (before[who], passed_on[where])[:: 1 if action == "release" else -1]
        target |= source
    for actor, known in zip(actors, before, strict=True):
        assert {number for number, moment in enumerate(moments) if actor.knows(*moment)} == known


def test_two_first_writes_at_the_same_instant_are_a_race(races, monkeypatch):
    arrived, note_store = [], history._note_store

    def meet(*arguments):  # by now each has looked for an earlier write
        arrived.append(None)
        wait_until(lambda: len(arrived) >= 2)
        note_store(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(history, "_note_store", meet)
        for job in [spawn(lambda mode=mode: os.environ.update(FTSAFE_TEST_MODE=mode)) for mode in "ab"]:
            job.result(LIMIT)
    del os.environ["FTSAFE_TEST_MODE"]
    (race,) = races
    assert "FTSAFE_TEST_MODE" in race["message"]
