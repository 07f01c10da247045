import os
import threading
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftsafe import FtsafeWarning
from ftsafe._models import turnstile as module
from ftsafe._models.turnstile import Claim, Needs, Turnstile
from support import LIMIT, spawn, wait_until


class Fixed(Claim):
    def __init__(self, reads="", writes="", parent=None, is_explicit=False):
        super().__init__(parent)
        self.fixed = Needs({*reads, *writes}, {*writes})
        self.is_explicit = is_explicit
        self.assessed = 0

    def assess(self):
        self.assessed += 1
        return self.fixed

    def describe(self):
        return "a claim"


@contextmanager
def holding(table, timeout=None, **needs):
    claim = Fixed(**needs)
    try:
        table.enter(claim, timeout)
        yield claim
    finally:
        table.leave(claim)


def visit(table, log, name, **needs):
    """Queue a claim from another thread. It notes its name once it is inside."""

    def job():
        with holding(table, **needs):
            log.append(name)

    before = table.waiting
    future = spawn(job)
    wait_until(lambda: table.waiting > before or future.done())
    return future


def finish(*futures):
    return [future.result(LIMIT) for future in futures]


def test_a_lone_thread_is_never_assessed():
    table = Turnstile()
    with holding(table, reads="a") as outer, holding(table, writes="a", parent=outer) as inner:
        assert outer.assessed == inner.assessed == 0


def test_only_overlapping_claims_wait():
    table, log = Turnstile(), []
    with holding(table, reads="a", writes="b"):
        finish(visit(table, log, "reads a", reads="a"), visit(table, log, "writes c", writes="c"))
        waiting = visit(table, log, "reads b", reads="b")
        assert log == ["reads a", "writes c"]
    finish(waiting)


def test_a_waiting_writer_stops_new_readers_and_they_go_before_the_next_writer():
    table, log = Turnstile(), []
    with holding(table, reads="a"):
        futures = [
            visit(table, log, "first writer", writes="a"),
            visit(table, log, "second writer", writes="a"),
            visit(table, log, "reader", reads="a"),
        ]
        assert not log
    finish(*futures)
    assert log == ["first writer", "reader", "second writer"]


def test_handed_off_work_passes_a_writer_that_waits_for_its_parent():
    table, log = Turnstile(), []
    with holding(table, reads="a") as outer:
        writer = visit(table, log, "writer", writes="a")
        finish(visit(table, log, "child", reads="a", parent=outer))
    finish(writer)
    assert log == ["child", "writer"]


def test_readers_that_all_come_to_write_take_turns():
    table, all_inside, writers = Turnstile(), threading.Barrier(3), []

    def upgrade():
        with holding(table, reads="a") as outer:
            all_inside.wait(LIMIT)
            with holding(table, writes="a", parent=outer):
                writers.append(table.waiting)

    finish(*(spawn(upgrade) for _ in range(3)))
    assert writers == [2, 1, 0]  # each wrote while all the others were parked


def crossing(table, is_explicit):
    both_inside = threading.Barrier(2)

    def cross(first, second):
        with holding(table, writes=first, is_explicit=is_explicit) as outer:
            both_inside.wait(LIMIT)
            with holding(table, writes=second, parent=outer, is_explicit=is_explicit):
                pass

    return [future.exception(LIMIT) for future in (spawn(cross, "a", "b"), spawn(cross, "b", "a"))]


def test_explicit_claims_in_opposite_orders_raise_in_one_thread():
    [error] = filter(None, crossing(Turnstile(), is_explicit=True))
    assert "waiting for each other" in str(error)


def test_automatic_claims_in_opposite_orders_go_on_with_a_warning(monkeypatch):
    warned = []
    monkeypatch.setattr(module, "_warn", warned.append)
    assert crossing(Turnstile(), is_explicit=False) == [None, None]
    assert len(warned) == 1


def test_a_writer_that_times_out_frees_those_behind_it():
    table, log = Turnstile(), []

    def write():
        with holding(table, timeout=0.5, writes="a"):
            pass

    with holding(table, reads="a"):
        writer = spawn(write)
        wait_until(lambda: table.waiting or writer.done())
        finish(visit(table, log, "reader", reads="a"))
        assert isinstance(writer.exception(LIMIT), TimeoutError)


def test_an_untraced_helper_of_an_idle_reader_passes_the_queue(monkeypatch):
    monkeypatch.setattr(module, "QUEUE_PATIENCE", 0.1)
    table, log = Turnstile(), []
    with holding(table, reads="a"):
        writer = visit(table, log, "writer", writes="a")
        finish(visit(table, log, "helper", reads="a"))
    finish(writer)
    assert log == ["helper", "writer"]


@pytest.mark.parametrize("is_explicit", [False, True])
def test_an_idle_writer_is_passed_in_the_end_unless_the_user_asked_for_it(monkeypatch, is_explicit):
    monkeypatch.setattr(module, "HOLDER_PATIENCE", 0.1)
    table, done = Turnstile(), threading.Event()

    def sit():
        with holding(table, writes="a", is_explicit=is_explicit):
            done.wait(LIMIT)

    holder = spawn(sit)
    wait_until(lambda: table._inside)
    is_admitted = False
    with pytest.warns(FtsafeWarning, match="ftsafe.carry"):
        try:
            with holding(table, timeout=1.5, reads="a"):
                is_admitted = True
        except TimeoutError:
            pass
    done.set()
    finish(holder)
    assert is_admitted != is_explicit


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_forgets_the_claims_of_other_threads():
    table, done = Turnstile(), threading.Event()

    def sit():
        with holding(table, writes="a"):
            done.wait(LIMIT)

    holder = spawn(sit)
    wait_until(lambda: table._inside)
    if (child := os.fork()) == 0:
        status = 1
        try:
            with holding(table, timeout=5, writes="a"):
                status = 0
        finally:
            os._exit(status)
    done.set()
    finish(holder)
    assert os.waitpid(child, 0)[1] == 0


needs = st.fixed_dictionaries({"reads": st.text("abc", max_size=2), "writes": st.text("abc", max_size=1)})


@given(st.lists(st.lists(needs, min_size=1, max_size=8), min_size=2, max_size=4))
def test_conflicting_claims_are_never_inside_together(programs):
    table, running, start = Turnstile(), set(), threading.Barrier(len(programs))

    def run(program):
        start.wait(LIMIT)
        for wanted in program * 3:
            with holding(table, **wanted) as claim:
                running.add(claim)
                os.sched_yield()
                assert not any(other is not claim and claim.conflicts_with(other) for other in running.copy())
                running.remove(claim)

    finish(*(spawn(run, program) for program in programs))
    assert not table._inside and not table.waiting
