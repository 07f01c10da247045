"""Requests on real threads take random steps. After each, what the manager did is checked against the rules."""

import os
import queue
import threading
import warnings
from itertools import combinations
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import ftsafe
from ftsafe._sync import claims, request
from ftsafe._sync.lock import Lock
from ftsafe._sync.modes import Access, Values
from ftsafe._sync.waits import graph, waiting_for
from support import EFFORT, wait_until

pytestmark = [pytest.mark.every_stack, pytest.mark.slow]
actors = st.integers(0, 3)
things = st.frozensets(st.sampled_from("ab"))
modes = st.one_of(
    st.tuples(st.sampled_from([0, 1]), st.builds(lambda reads, writes: Access(reads | writes, writes), things, things)),
    st.tuples(st.just(2), st.builds(Values, st.none() | st.dictionaries(st.sampled_from("ab"), st.booleans()))),
)


class Actor:
    def __init__(self):
        self.steps, self.unfinished, self.held, self.loan = queue.SimpleQueue(), [], [], ()
        self.asking = self.joining = None
        self.worker = threading.Thread(target=self._live, daemon=True)
        with request.seeing(()):
            self.worker.start()
        self.thread = self.worker.ident

    def do(self, step):
        self.unfinished.append(step)
        self.steps.put(step)

    def _live(self):
        while step := self.steps.get():
            try:
                step()
            finally:
                self.unfinished.remove(step)


class Requests(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.locks = [Lock("first"), Lock("second"), Lock("third", nests=True)]
        self.actors = [Actor() for _ in range(4)]
        self.problems, self.records, self.unwinding = [], {}, set()
        self.warn, claims.warn = claims.warn, lambda _: None

    def settle(self):
        def is_still():
            with graph:
                return all(not each.unfinished or each.thread in graph.waits for each in self.actors)

        wait_until(is_still)

    def free(self, number):
        return None if (actor := self.actors[number]).unfinished else actor

    @rule(number=actors, wanted=modes, is_explicit=st.booleans(), timeout=st.sampled_from([None, None, 0]))
    def acquire(self, number, wanted, is_explicit, timeout):
        if not (actor := self.free(number)):
            return
        lock, mode = self.locks[wanted[0]], wanted[1]

        def step():
            claim = actor.asking = lock.hold(mode, "a claim", timeout)
            claim.is_explicit, own = is_explicit, {*actor.held, *actor.loan}
            self.records[claim] = SimpleNamespace(own=own, number=len(self.records), actor=actor)
            was_alone = not any(each.held or each.unfinished for each in self.actors if each is not actor)
            try:
                actor.held.append(claim.__enter__())
            except TimeoutError:
                self.problems += ["timed out for nothing"] * (timeout is None or was_alone)
            except ftsafe.DeadlockError:
                is_forced = any(other.is_explicit for each in self.locks for other in list(each.holders))
                self.problems += ["raised with no explicit block"] * (not is_forced)
                self.unwinding.update(actor.held)
            finally:
                actor.asking = None

        actor.do(step)
        self.settle()

    @rule(number=actors, which=st.integers(0, 3), how=st.sampled_from(["exit", "error", "elsewhere"]))
    def release(self, number, which, how):
        if (actor := self.free(number)) and actor.held:
            claim = actor.held.pop(which % len(actor.held))
            if how == "elsewhere":
                claim.release()
            else:
                actor.do(lambda: claim.__exit__(*((KeyError, KeyError(), None) if how == "error" else [None] * 3)))
            self.settle()

    @rule(giver=actors, taker=actors)
    def hand_off(self, giver, taker):
        if (actor := self.free(taker)) and not actor.held and giver != taker:
            actor.loan = tuple(self.actors[giver].held)
            actor.do(lambda: request.blocks.set(actor.loan))
            self.settle()

    @rule(number=actors, other=actors)
    def join(self, number, other):
        awaited = target = self.actors[other]
        while target.joining:
            target = target.joining[0]
        if (actor := self.free(number)) and target is not actor:  # a cycle of joins alone is the program's own
            actor.joining = awaited, (ended := threading.Event())

            def step():
                try:
                    with waiting_for(awaited, None):
                        ended.wait()
                except ftsafe.DeadlockError:  # in taking back an explicit block that it had lent
                    self.unwinding.update(actor.held)

            actor.do(step)
            self.settle()

    @rule(number=actors)
    def end_join(self, number):
        if joining := (actor := self.actors[number]).joining:
            actor.joining = None
            wait = graph.waits[actor.thread]
            joining[1].set()
            wait_until(lambda: wait not in graph.joins)
            self.settle()

    @precondition(lambda self: any(lock.queue for lock in self.locks))
    @rule(number=actors)
    def fork(self, number):
        def step():
            with warnings.catch_warnings(action="ignore"):
                if not (child := os.fork()):
                    kept = {claim for lock in self.locks for claim in lock.holders}
                    is_clean = not graph.waits and not any(lock.queue for lock in self.locks)
                    os._exit(not is_clean or kept != {claim for claim in {*actor.held, *actor.loan} if claim.is_open})
            self.problems += ["a child kept the wrong claims"] * bool(os.waitpid(child, 0)[1])

        if actor := self.free(number):
            actor.do(step)
            self.settle()

    def is_parked(self, claim):
        return claim.thread in graph.waits or claim in self.unwinding

    @invariant()
    def claims_that_conflict_are_inside_together_only_by_right(self):
        for lock in self.locks:
            for first, second in combinations(lock.holders, 2):  # in the order that they got in
                record = self.records[second]
                if first.mode.conflicts(second.mode) and first not in record.own and not hasattr(record, "checked"):
                    was_passed_before = any(first in claim.owned for claim in record.own)
                    assert self.is_parked(first) or was_passed_before, "a claim ran beside a running holder"
                    assert not first.is_explicit or self.records[first].actor.joining or was_passed_before
            for claim in lock.holders:
                self.records[claim].checked = True
        assert not self.problems

    @invariant()
    def nobody_waits_for_nothing(self):
        for lock in self.locks:
            for position, claim in enumerate(lock.queue):
                assert any(map(claim.is_blocked_by, [*lock.holders, *lock.queue[:position]]))

    def teardown(self):
        """Ending everything that can end must end everything: no cycle was missed."""
        try:
            while any(actor.held or actor.unfinished for actor in self.actors):
                free = [number for number, actor in enumerate(self.actors) if self.free(number) and actor.held]
                joined = [number for number, actor in enumerate(self.actors) if actor.joining]
                joined = [number for number in joined if not self.actors[number].joining[0].unfinished]
                assert free or joined, "the requests are stuck"
                self.release(free[0], -1, "exit") if free else self.end_join(joined[0])
            assert not any(lock.holders or lock.writers or lock.queue for lock in self.locks)
        finally:
            claims.warn = self.warn
            for actor in self.actors:
                actor.steps.put(None)


TestRequests = Requests.TestCase
TestRequests.settings = settings(max_examples=settings().max_examples * 2 * EFFORT, stateful_step_count=40)
