"""One lock: who goes in, and in what order."""

import gc
import signal
import sys
import threading

import pytest

import ftsafe
from ftsafe._sync import request
from ftsafe._sync.lock import EXCLUSIVE, SHARED, Claim, Lock
from ftsafe._sync.modes import Access, Values, writing
from ftsafe._sync.waits import graph
from support import LIMIT, elsewhere, spawn, wait_until

pytestmark = pytest.mark.every_stack


def visit(lock, mode, log, name, timeout=None):
    """Ask for the lock from another request, which notes its name once inside. Return when it is in or queued."""

    def job():
        with lock.hold(mode, name, timeout):
            log.append(name)

    before = set(graph.waits)
    future = spawn(job)
    wait_until(lambda: set(graph.waits) - before or future.done())
    return future


def finish(*futures):
    return [future.result(LIMIT) for future in futures]


def test_only_claims_that_overlap_wait():
    lock, log = Lock("it"), []
    with lock.hold(Access({"a", "b"}, {"b"}), "holder"):
        finish(visit(lock, Access({"a"}), log, "reads a"), visit(lock, writing({"c"}), log, "writes c"))
        waiting = visit(lock, Access({"b"}), log, "reads b")
        assert log == ["reads a", "writes c"]
    finish(waiting)


def test_those_who_agree_on_values_share():
    lock, log = Lock("it"), []
    with lock.hold(Values({"a": 1}), "holder"):
        finish(visit(lock, Values({"a": 1, "b": 2}), log, "agrees"))
        waiting = [visit(lock, Values({"a": 2}), log, "differs"), visit(lock, Values(None), log, "clears")]
        assert log == ["agrees"]
    finish(*waiting)


def test_waiters_go_in_as_they_came():
    lock, log, modes = Lock("it"), [], [EXCLUSIVE, SHARED, EXCLUSIVE, EXCLUSIVE, SHARED]
    with lock.hold(SHARED, "holder"):
        futures = [visit(lock, mode, log, str(number)) for number, mode in enumerate(modes)]
        assert not log
    finish(*futures)
    assert log == list("01234")


def test_a_request_and_the_work_that_it_carries_pass_a_writer_that_waits_for_them():
    lock, log = Lock("it"), []
    with lock.hold(SHARED, "holder"):
        writer = visit(lock, EXCLUSIVE, log, "writer")
        with lock.hold(EXCLUSIVE, "upgrade"), lock.hold(SHARED, "nested"):
            elsewhere(ftsafe.carry(lambda: lock.acquire(EXCLUSIVE, "carried").release()))
        assert not log
    finish(writer)


def test_pieces_of_carried_work_still_exclude_each_other():
    lock = Lock("it")
    with lock.hold(EXCLUSIVE, "holder"):
        carried = ftsafe.carry(lambda: lock.acquire(EXCLUSIVE, "second").release())
        with lock.hold(EXCLUSIVE, "first"):
            second = spawn(carried)
            wait_until(lambda: lock.queue)
        second.result(LIMIT)


def test_a_writer_that_times_out_frees_those_behind_it():
    lock, log = Lock("the thing"), []
    with lock.hold(SHARED, "holder"):
        writer = visit(lock, EXCLUSIVE, log, "writer", timeout=0.3)
        finish(visit(lock, SHARED, log, "reader"))
        with pytest.raises(TimeoutError, match=r"writer waited 0\.3 s for the thing"):
            writer.result(LIMIT)
    assert log == ["reader"] and not lock.holders


@pytest.mark.parametrize("modes", [[EXCLUSIVE], [SHARED], [SHARED, EXCLUSIVE]], ids=["writers", "readers", "both"])
def test_a_hand_over_looks_at_few_claims_however_many_wait(modes, monkeypatch):
    lock, log, looks, conflicts = Lock("it"), [], [], Access.conflicts
    monkeypatch.setattr(Access, "conflicts", lambda *pair: looks.append(1) or conflicts(*pair))
    with lock.hold(EXCLUSIVE, "holder"):
        futures = [visit(lock, modes[number % len(modes)], log, "waiter") for number in range(200)]
    finish(*futures)
    assert len(looks) <= 4 * len(futures)


def test_a_costly_mode_is_worked_out_only_when_it_meets_a_writer():
    class Costly(Access):
        def complete(self):
            asked.add(self)
            self.reads = {"found"}

    lock, asked = Lock("it"), set()
    with lock.hold(Costly(), "outer"), lock.hold(Costly(), "inner"):
        finish(visit(lock, SHARED, [], "reader"))
        assert not asked
        finish(visit(lock, EXCLUSIVE, [], "a writer of something else"))
        assert len(asked) == 2


def test_a_context_keeps_no_trail_of_closed_claims():
    lock = Lock("it")
    last = lock.acquire(SHARED, "claim")
    for _ in range(100):
        last, earlier = lock.acquire(SHARED, "claim"), last
        earlier.release()
    last.release()
    assert len(request.blocks.get()) <= 2


def test_a_finalizer_that_interrupts_the_manager_may_release_and_acquire():
    lock, other, log = Lock("it"), Lock("another"), []
    held, foreign = lock.acquire(EXCLUSIVE, "holder"), elsewhere(other.acquire, EXCLUSIVE, "a stranger")
    waiter = visit(lock, EXCLUSIVE, log, "waiter")

    class Garbage:
        def __del__(self):
            held.release()
            other.acquire(EXCLUSIVE, "the finalizer").release()

    with pytest.warns(ftsafe.FtsafeWarning, match="the finalizer in a finalizer .* cannot wait for a stranger"), graph:
        Garbage()
        gc.collect()
    finish(waiter)
    foreign.release()


def test_an_interrupted_wait_leaves_no_trace():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach the main thread only")
    lock = Lock("it")
    reader = elsewhere(lock.acquire, SHARED, "reader")

    def interrupt():
        wait_until(lambda: graph.waits)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        spawn(interrupt)
        with pytest.raises(KeyboardInterrupt):
            lock.acquire(EXCLUSIVE, "writer", timeout=5)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (list(lock.holders), lock.queue) == ([reader], [])


def test_a_reader_never_waits_for_a_writer_that_has_queued_behind_it():
    """The steps of `acquire` and `release` are taken apart, to show the writer to two readers as it passes."""
    lock, log = Lock("it"), []
    leaving, passing = lock.acquire(EXCLUSIVE, "leaving"), lock.hold(EXCLUSIVE, "passing")
    first = visit(lock, SHARED, log, "first")
    lock._unlist(leaving)
    lock.writers[passing] = lock.holders[passing] = passing.is_open = True
    second = visit(lock, SHARED, log, "second")
    leaving.release()
    finish(spawn(lambda: (lock.contend(passing, ()), passing.release())), first, second)
    assert sorted(log) == ["first", "second"]


def test_a_claim_that_asks_again_is_not_granted_through_what_it_watched_before():
    """A model's call does so when the model has changed. It was left in the queue, and held up others for good."""
    lock = Lock("a lock")
    watched_before, holder = Claim(lock, SHARED, "an earlier holder"), elsewhere(lock.acquire, EXCLUSIVE, "a holder")
    again = Claim(lock, SHARED, "a reader")
    watched_before.watchers = [again]

    def is_at_the_mutex():
        frame = sys._current_frames()[again.thread]
        return frame.f_code is type(graph).__enter__.__code__ and frame.f_back.f_code.co_name == "contend"

    with graph:
        asking = spawn(again.__enter__)
        wait_until(is_at_the_mutex)
        holder.release()
        graph.departures.append(watched_before)
    asking.result(LIMIT).release()
    assert lock.queue == [] and not lock.holders
