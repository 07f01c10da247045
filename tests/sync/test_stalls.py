"""Holders that wait for something which the graph cannot see. The sleeps here are the subject, not a way to race."""

import asyncio
import multiprocessing
import queue
import socket
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import ftsafe
from ftsafe._overrides.propagation import ExplicitBlock, HeldBlock
from ftsafe._sync import stalls
from ftsafe._sync.lock import EXCLUSIVE, SHARED, Lock
from support import LIMIT, elsewhere, run_python, spawn, wait_until

pytestmark = pytest.mark.every_stack
STALL = 0.1


@pytest.fixture(autouse=True)
def short_stall_time(no_looks, monkeypatch):
    monkeypatch.setenv("FTSAFE_STALL_TIMEOUT", f"{STALL}")


def on_a_queue(kind):
    def make():
        answers = kind()
        return lambda: answers.get(), lambda: answers.put(None)

    return make


def on_an_event():
    event = threading.Event()
    return event.wait, event.set


def on_a_lock():
    (lock := threading.Lock()).acquire()

    def wait():
        with lock:
            pass

    return wait, lock.release


def polling():
    event = threading.Event()

    def wait():
        while not event.is_set():
            time.sleep(0.01)

    return wait, event.set


def on_an_event_loop():
    event = threading.Event()
    return lambda: asyncio.run(asyncio.to_thread(event.wait)), event.set


def on_a_pipe():
    near, far = multiprocessing.Pipe()
    return near.recv, lambda: far.send(None)


def on_a_socket():
    near, far = socket.socketpair()
    return lambda: (near.recv(1), near.close()), far.close


def asleep():
    flag = []

    def nap():
        while not flag:
            time.sleep(2 * STALL)

    return nap, lambda: flag.append(True)


def holding(block, wait):
    def the_holders_code():
        with block:
            wait()

    future = spawn(the_holders_code)
    wait_until(lambda: block in block.lock.holders)
    return future


UNSEEN = [on_an_event, on_a_queue(queue.Queue), on_a_queue(queue.SimpleQueue), on_a_lock, polling, on_an_event_loop]


@pytest.mark.parametrize("unseen", [*UNSEEN, on_a_pipe, on_a_socket, asleep])
def test_a_wait_behind_an_idle_holder_is_heard_and_ends_in_an_error_with_both_stacks(unseen):
    lock, (wait, end) = Lock("the thing"), unseen()
    holder = holding(block := HeldBlock(lock, EXCLUSIVE, "the block"), wait)
    block.advice = "It stores slots."
    with (
        pytest.warns(ftsafe.FtsafeWarning, match="keeps waiting") as said,
        pytest.raises(ftsafe.DeadlockError) as error,
    ):
        lock.acquire(EXCLUSIVE, "the work")
    assert list(lock.holders) == [block] and len(said) == 1
    end()
    holder.result(LIMIT)
    message = str(error.value)
    assert "the work needs the thing, but the block" in message and "It stores slots." in message and "carry" in message
    assert "in the_holders_code" in message and "in test_a_wait_behind" in message


@pytest.mark.parametrize("unseen", [on_an_event, polling])
def test_when_told_to_the_waiter_goes_on_with_one_warning_that_has_both_stacks(unseen, monkeypatch):
    monkeypatch.setenv("FTSAFE_ON_STALL", "warn")
    lock, (wait, end) = Lock("the thing"), unseen()
    holder = holding(HeldBlock(lock, EXCLUSIVE, "the block"), wait)
    with pytest.warns(ftsafe.FtsafeWarning, match="the work needs the thing, but the block") as said:
        for _ in range(5):
            lock.acquire(EXCLUSIVE, "the work", LIMIT).release()
    end()
    holder.result(LIMIT)
    [warning] = said
    assert "in the_holders_code" in str(warning.message) and "in test_when_told_to" in str(warning.message)
    assert warning.filename == __file__


def computing(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def waiting_for_busy_work(seconds):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(computing, seconds).result()


def waiting_for_a_device(seconds):
    def synchronize():
        time.sleep(seconds)

    synchronize()


@pytest.mark.parametrize("slow", [computing, waiting_for_busy_work, waiting_for_a_device])
def test_a_holder_that_is_only_slow_is_left_in_peace(slow, monkeypatch):
    monkeypatch.setenv("FTSAFE_STALL_TIMEOUT", f"{5 * STALL}")  # a busy machine can take STALL to start a thread
    lock = Lock("it")
    holder = holding(block := HeldBlock(lock, EXCLUSIVE, "the block"), lambda: slow(15 * STALL))
    with warnings.catch_warnings(action="error"), lock.hold(EXCLUSIVE, "the work"):
        assert block not in lock.holders
    holder.result(LIMIT)


@pytest.mark.filterwarnings("ignore:.*has stood idle")
@pytest.mark.parametrize("why", ["a download", "a timeout of its own"])
def test_a_waiter_is_heard_but_does_not_give_up_for(why, monkeypatch):
    lock, (wait, end) = Lock("it"), on_an_event()
    holder = holding(block := HeldBlock(lock, EXCLUSIVE, "the block"), wait)
    if why == "a download":
        monkeypatch.setitem(stalls.downloads, block, True)
    waiter = spawn(lambda: lock.acquire(EXCLUSIVE, "the work", None if why == "a download" else LIMIT).release())
    wait_until(lambda: waiter.done() or (block.idleness and time.monotonic() - block.idleness.since > 8 * STALL))
    assert block.idleness.was_reported and not waiter.done()
    end()
    holder.result(LIMIT), waiter.result(LIMIT)


@pytest.mark.parametrize(
    ("kind", "action", "error"),
    [
        (ExplicitBlock, "warn", TimeoutError),
        (HeldBlock, " WAIT ", TimeoutError),
        (HeldBlock, "raise", ftsafe.DeadlockError),
    ],
)
def test_the_waiter_stays_out_of_an_explicit_block_or_when_told_to(kind, action, error, monkeypatch):
    monkeypatch.setenv("FTSAFE_ON_STALL", action)
    lock, (wait, end) = Lock("it"), on_an_event()
    holder = holding(kind(lock, EXCLUSIVE, "the block"), wait)
    with warnings.catch_warnings(record=True, action="always") as said, pytest.raises(error):
        lock.acquire(SHARED, "the work", 10 * STALL)
    assert len(said) == (error is TimeoutError)
    end()
    holder.result(LIMIT)


def test_a_reader_passes_the_queue_of_a_parked_reader_without_a_word():
    lock = Lock("it")
    with ExplicitBlock(lock, SHARED, "a reader"), warnings.catch_warnings(action="ignore"):
        writer = spawn(lambda: ExplicitBlock(lock, EXCLUSIVE, "a writer").__enter__().release())
        wait_until(lambda: lock.queue)
        elsewhere(lambda: lock.acquire(SHARED, "its helper").release())
        assert not writer.done()
    writer.result(LIMIT)


@pytest.mark.parametrize(
    ("typed", "seconds"), [("", 10), (" 2.5 ", 2.5), ("30S", 30), ("500 ms", 0.5), ("2 mins", 120)]
)
def test_the_stall_time_as_people_type_it(typed, seconds, monkeypatch):
    monkeypatch.setenv("FTSAFE_STALL_TIMEOUT", typed)
    assert stalls.settings() == ("", seconds)


@pytest.mark.parametrize(
    ("name", "typed"), [("FTSAFE_ON_STALL", "panic"), *(("FTSAFE_STALL_TIMEOUT", bad) for bad in ("soon", "-1", "nan"))]
)
def test_a_bad_setting_is_named(name, typed):
    done = run_python("-c", "import ftsafe.auto", env={name: typed})
    assert done.returncode and name in done.stderr and repr(typed) in done.stderr
    done = run_python(
        "-c", "import ftsafe; print(ftsafe.status()['torch.jit'].state)", env={name: typed, "FTSAFE_AUTO": "1"}
    )
    assert name in done.stderr and done.stdout.strip() == "waiting"
