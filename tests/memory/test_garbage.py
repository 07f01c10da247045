import gc
import threading
import weakref

import pytest

import ftsafe
from ftsafe._process import garbage
from support import LIMIT, elsewhere, run_program, spawn, wait_until

pytestmark = pytest.mark.every_stack


class Cycle:
    def __init__(self, finalizer=None):
        self.itself, self.finalizer = self, finalizer

    def __del__(self):
        if self.finalizer:
            self.finalizer()


@pytest.fixture
def stuck_collection():
    """Start a collection with `collector`, and hold it in a finalizer until the event that is returned is set."""
    inside, leave, threads = threading.Event(), threading.Event(), []

    def start(collector):
        threads.append(spawn(lambda: (bool(Cycle(lambda: (inside.set(), leave.wait(LIMIT)))), collector())))
        assert inside.wait(LIMIT)
        return leave

    with ftsafe.gc_paused():
        yield start
        leave.set()
        threads[0].result(LIMIT)


def test_crossed_pauses_keep_the_collector_off_until_the_last_ends():
    first, second = ftsafe.gc_paused(), ftsafe.gc_paused()
    first.__enter__()
    elsewhere(second.__enter__)
    first.__exit__(None, None, None)
    assert not gc.isenabled()
    elsewhere(second.__exit__, None, None, None)
    assert gc.isenabled()


def test_an_error_ends_the_pause_and_a_disabled_collector_stays_so():
    with pytest.raises(ZeroDivisionError):
        ftsafe.gc_paused()(divmod)(1, 0)
    assert gc.isenabled()
    gc.disable()
    try:
        with ftsafe.gc_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_the_collection_asked_for_comes_when_the_last_pause_ends():
    with ftsafe.gc_paused():
        with ftsafe.gc_paused(after=" Collect"):
            watch = weakref.ref(Cycle())
        assert watch() is not None
    assert watch() is None
    with pytest.raises(ValueError, match="'resume' or 'collect'"):
        ftsafe.gc_paused(after=True)


@pytest.mark.parametrize("collector", [gc.collect, ftsafe.collect], ids=["gc", "ftsafe"])
def test_callers_that_meet_a_collection_wait_and_share_the_next(stuck_collection, collector, monkeypatch):
    leave, asking = stuck_collection(collector), []
    monkeypatch.setattr(garbage, "_inside_finalizer", lambda: asking.append(1))

    def caller():
        watch = weakref.ref(Cycle())
        ftsafe.collect()
        return watch() is None

    callers = [spawn(caller) for _ in range(6)]
    wait_until(lambda: len(asking) == 6)
    before = gc.get_stats()[2]["collections"]
    leave.set()
    assert all(each.result(LIMIT) for each in callers)
    assert gc.get_stats()[2]["collections"] - before <= 3  # the stuck one, and two if one had begun before the last ask


def test_collect_gives_up_with_a_warning_if_a_finalizer_waits_for_the_caller(stuck_collection, monkeypatch):
    stuck_collection(gc.collect)
    monkeypatch.setattr(garbage, "PATIENCE", 0.02)
    with pytest.warns(ftsafe.FtsafeWarning, match="gave up"):
        ftsafe.collect()


@pytest.mark.filterwarnings("error")
def test_a_finalizer_may_call_collect():
    results = []
    with ftsafe.gc_paused():
        Cycle(lambda: results.append(ftsafe.collect()))
        gc.collect()
    assert results == [0]


def test_a_forked_child_drops_the_pauses_of_threads_that_it_lacks():
    output = run_program("""
        import gc, os, threading, ftsafe
        pause = ftsafe.gc_paused()
        thread = threading.Thread(target=pause.__enter__)
        thread.start(), thread.join()
        if os.fork():
            os.wait()
        print(gc.isenabled(), ftsafe.collect() >= 0)
    """)
    assert output.splitlines() == ["True True", "False True"]
