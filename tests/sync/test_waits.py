"""The wait-for graph: lending, and cycles."""

import asyncio
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import pytest

import ftsafe
from ftsafe._overrides.propagation import ExplicitBlock, HeldBlock
from ftsafe._sync import waits
from ftsafe._sync.lock import EXCLUSIVE, SHARED, Lock
from support import LIMIT, spawn, wait_until

pytestmark = [pytest.mark.every_stack, pytest.mark.filterwarnings("error::ftsafe.FtsafeWarning")]


def use(lock, mode=EXCLUSIVE):
    with lock.hold(mode, "the work"):
        return "done"


def by_join(work):
    results = []
    (thread := threading.Thread(target=lambda: results.append(work()))).start()
    thread.join()
    return results[0]


def by_shutdown(work):
    with ThreadPoolExecutor(2) as pool:
        tasks = [pool.submit(work) for _ in range(5)]
    return tasks[-1].result()


def in_a_pool(wait):
    def run(work):
        pool = ThreadPoolExecutor(2)
        try:
            return wait([pool.submit(work) for _ in range(5)])
        finally:
            pool.shutdown(wait=False)

    return run


WAYS_TO_WAIT = {
    "join": by_join,
    "join of a join": lambda work: by_join(lambda: by_join(work)),
    "shutdown": by_shutdown,
    "result": in_a_pool(lambda tasks: [task.result() for task in tasks][-1]),
    "result with a limit": in_a_pool(lambda tasks: [task.result(LIMIT) for task in tasks][-1]),
    "wait": in_a_pool(lambda tasks: futures.wait(tasks).done.pop().result()),
    "as_completed": in_a_pool(lambda tasks: [task.result() for task in futures.as_completed(tasks)][-1]),
    "to_thread": lambda work: asyncio.run(asyncio.to_thread(work)),
}


@pytest.mark.parametrize("kind", [HeldBlock, ExplicitBlock])
@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_a_holder_that_waits_for_the_work_lends_it_the_lock_and_nobody_else(way, kind):
    lock = Lock("it")
    with kind(lock, EXCLUSIVE, "the holder"):
        stranger = spawn(use, lock)
        wait_until(lambda: lock.queue)
        assert WAYS_TO_WAIT[way](lambda: use(lock)) == "done"
        assert not stranger.done()
    assert stranger.result(LIMIT)


def test_a_short_look_at_the_work_lends_nothing():
    lock = Lock("it")
    with ThreadPoolExecutor(1) as pool, HeldBlock(lock, EXCLUSIVE, "the holder"):
        (thread := threading.Thread(target=use, args=[lock])).start()
        task = pool.submit(use, lock)
        wait_until(lambda: len(lock.queue) == 2)
        thread.join(0.05)
        assert thread.is_alive() and not futures.wait([task], 0.05).done
        assert task.result(1) == "done", "a wait that would fail is no mere look"
    thread.join()


def test_an_explicit_holder_whose_wait_runs_out_goes_on_only_once_it_has_the_lock_back(monkeypatch):
    monkeypatch.setattr(waits, "POLL", 0)
    lock, order = Lock("it"), []

    def borrow():
        with lock.hold(EXCLUSIVE, "the work"):
            wait_until(lambda: lock.queue)
            order.append("the work ends")

    with ExplicitBlock(lock, EXCLUSIVE, "the holder"):
        (thread := threading.Thread(target=borrow)).start()
        wait_until(lambda: waits.graph.waits)
        thread.join(0.05)
        order.append("the holder goes on")
    thread.join()
    assert order == ["the work ends", "the holder goes on"]


def test_readers_that_all_come_to_write_take_turns():
    lock, all_inside, parked = Lock("it"), threading.Barrier(3), []

    def upgrade():
        with lock.hold(SHARED, "reader"):
            all_inside.wait(LIMIT)
            with lock.hold(EXCLUSIVE, "writer"):
                parked.append(len(lock.queue))

    assert [future.result(LIMIT) for future in [spawn(upgrade) for _ in range(3)]] == [None] * 3
    assert parked == [2, 1, 0]


def crossing(kinds, **options):
    """Each thread takes a lock of its own, and then the next one's. The last closes the cycle."""
    locks = [Lock(f"lock {number}", **options) for number in range(len(kinds))]

    def cross(number):
        with kinds[number](locks[number], EXCLUSIVE, f"block {number}"):
            wait_until(lambda: all(lock.holders for lock in locks) and len(waits.graph.waits) == number)
            use(locks[(number + 1) % len(locks)])

    return [future.exception(LIMIT) for future in [spawn(cross, number) for number in range(len(locks))]]


@pytest.mark.parametrize("length", [2, 3])
def test_a_cycle_of_explicit_blocks_raises_in_the_request_that_closed_it(length):
    *others, error = crossing([ExplicitBlock] * length)
    assert not any(others) and isinstance(error, ftsafe.DeadlockError) and isinstance(error, RuntimeError)
    assert all(f"lock {number}, held by block {number}" in str(error) for number in range(length))
    assert str(error).count("in cross") == length


def test_a_holder_that_was_passed_stays_put_while_its_guest_runs_though_a_second_cycle_is_left(monkeypatch):
    monkeypatch.setattr("ftsafe._sync.claims.warn", lambda _: None)
    flags, first, second = Lock("flags", nests=True), Lock("first"), Lock("second")
    all_hold, go_on, log = threading.Barrier(3), threading.Event(), []

    def guest():
        with first.hold(SHARED, "a reader"):
            all_hold.wait(LIMIT)
            with flags.hold(EXCLUSIVE, "the guest"):
                log.append("guest")
                go_on.wait(LIMIT)

    def host():
        with flags.hold(EXCLUSIVE, "the host"), ExplicitBlock(first, SHARED, "a block"):
            all_hold.wait(LIMIT)
            wait_until(lambda: len(waits.graph.waits) == 2)
            log.append(use(second))

    def writer():
        with second.hold(EXCLUSIVE, "a writer"):
            all_hold.wait(LIMIT)
            use(first)

    futures = [spawn(each) for each in (guest, host, writer)]
    wait_until(lambda: log)
    with waits.graph:
        assert (log, len(waits.graph.waits)) == (["guest"], 2)
    go_on.set()
    assert [future.result(LIMIT) for future in futures] == [None] * 3 and log == ["guest", "done"]


def test_nobody_is_let_in_beside_a_request_that_only_tries_a_lock():
    first, second = Lock("first", nests=True), Lock("second")

    def in_reverse():
        with ExplicitBlock(second, EXCLUSIVE, "a block"):
            return use(first)

    with HeldBlock(first, EXCLUSIVE, "a block"):
        other = spawn(in_reverse)
        wait_until(lambda: waits.graph.waits)
        with pytest.raises(TimeoutError):
            second.acquire(EXCLUSIVE, "a try", 0)
        assert not other.done()
    assert other.result(LIMIT) == "done"


@pytest.mark.parametrize("kinds", [[HeldBlock, HeldBlock], [ExplicitBlock, HeldBlock], [HeldBlock, ExplicitBlock]])
def test_a_cycle_that_stock_does_not_have_goes_on_with_one_warning(kinds, monkeypatch):
    monkeypatch.setattr("ftsafe._sync.claims.warn", (said := []).append)  # a thread may have filters of its own
    assert crossing(kinds) == [None, None]
    assert len(said) == 1 and f"in the middle of block {kinds.index(HeldBlock)}" in said[0]


def test_locks_that_nest_are_passed_in_silence():
    assert crossing([HeldBlock, HeldBlock], nests=True) == [None, None]


def test_a_reader_passes_a_queued_writer_rather_than_close_a_cycle():
    first, second = Lock("first"), Lock("second")

    def read_then_take():
        with ExplicitBlock(first, SHARED, "reader"):
            use(second)

    with ExplicitBlock(second, EXCLUSIVE, "holder"):
        reader = spawn(read_then_take)
        wait_until(lambda: second.queue)
        writer = spawn(use, first)
        wait_until(lambda: first.queue)
        assert use(first, SHARED) and not writer.done()
    assert (reader.result(LIMIT), writer.result(LIMIT)) == (None, "done")


def beside_a_task_inside(block, lock):
    async def main():
        inside, done = asyncio.Event(), asyncio.Event()

        async def hold():
            with block:
                inside.set()
                await done.wait()

        holder = asyncio.create_task(hold())
        await inside.wait()
        try:
            return use(lock)
        finally:
            done.set()
            await holder

    return asyncio.run(main())


def test_another_task_on_the_loop_is_not_the_holder_and_never_blocks_the_loop():
    lock = Lock("it")
    with pytest.raises(ftsafe.DeadlockError, match="held by the user's block"):
        beside_a_task_inside(ExplicitBlock(lock, EXCLUSIVE, "the user's block"), lock)
    with pytest.warns(ftsafe.FtsafeWarning, match="in the middle of a library's block"):
        assert beside_a_task_inside(HeldBlock(lock, EXCLUSIVE, "a library's block"), lock)
