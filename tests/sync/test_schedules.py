"""The explorer on every pair and triple of the manager's core operations, and on managers with a bug planted."""

import os
from contextlib import suppress
from functools import partial
from itertools import combinations_with_replacement
from types import SimpleNamespace

import pytest

import ftsafe
from ftsafe._sync import waits
from ftsafe._sync.lock import EXCLUSIVE, SHARED, Claim, Lock
from ftsafe.stress import explore

SCHEDULES = int(os.environ.get("SCHEDULES", 25))
"""For each program. Raise it after a change to the manager."""


def inside(state, role):
    state.inside.append(role)
    assert state.inside == ["writer"] or "writer" not in state.inside, "a writer had company"
    state.inside.remove(role)


def read(state):
    with state.first.hold(SHARED, "read"):
        inside(state, "reader")


def write(state):
    with state.first.hold(EXCLUSIVE, "write"):
        inside(state, "writer")


def upgrade(state):
    with state.first.hold(SHARED, "read"):
        write(state)


def give_up(state):
    with suppress(TimeoutError), state.first.hold(EXCLUSIVE, "give up", 0):
        inside(state, "writer")


def in_order(state, names=("first", "second")):
    outer, inner = (getattr(state, name).hold(EXCLUSIVE, name) for name in names)
    outer.is_explicit = inner.is_explicit = True
    with suppress(ftsafe.DeadlockError), outer, inner:
        inside(state, "writer")


def in_reverse(state):
    in_order(state, ("second", "first"))


def program(*threads):
    def setup():
        waits.graph.__init__()  # a failed run leaves its threads waiting
        return SimpleNamespace(first=Lock("first"), second=Lock("second"), inside=[])

    def check(state):
        return not (state.first.holders or state.first.writers or state.first.queue or waits.graph.waits)

    return partial(explore, *threads, setup=setup, check=check)


OPERATIONS = [read, write, upgrade, give_up, in_order, in_reverse]


@pytest.mark.filterwarnings("ignore::ftsafe.FtsafeWarning")
@pytest.mark.parametrize(
    "threads",
    [threads for count in (2, 3) for threads in combinations_with_replacement(OPERATIONS, count)],
    ids=lambda threads: "+".join(thread.__name__ for thread in threads),
)
def test_no_schedule_breaks_exclusion_or_strands_a_waiter(threads):
    found = program(*threads)(schedules=SCHEDULES * (4 if len(threads) == 2 else 1))
    assert found.failure is None, str(found)


@pytest.fixture
def planted(monkeypatch):
    yield monkeypatch.setattr
    waits.graph.__init__()


def test_a_claim_that_looks_before_it_lists_itself_is_caught(planted):
    acquire = Claim.acquire

    def look_first(claim):
        if claim.lock.holders or claim.lock.queue:
            return acquire(claim)
        claim.lock.holders[claim] = claim.lock.writers[claim] = True
        return None

    planted(Claim, "acquire", look_first)
    assert "a writer had company" in program(write, write)(schedules=2000).failure.headline


def test_a_release_that_looks_at_the_queue_too_early_is_caught(planted):
    def release(claim):
        had_queue = bool(claim.lock.queue)
        claim.lock.holders.pop(claim, None)
        claim.lock.writers.pop(claim, None)
        if had_queue:
            waits.departed(claim)

    planted(Claim, "release", release)
    assert program(write, write)(schedules=2000).failure.kind == "deadlock"


def test_a_graph_that_misses_cycles_is_caught(planted):
    planted(type(waits.graph), "_break_a_cycle", lambda _: False)
    assert program(upgrade, upgrade)(schedules=2000).failure.kind == "deadlock"
