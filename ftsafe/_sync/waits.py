"""The wait-for graph: which thread waits for a lock, or for work on another thread.

Every lock is in it, so a cycle is seen as it closes. The stock libraries have no such locks, and a program that worked
there must go on working, so a cycle is broken in the least harmful way that there is:

1. A waiter that only has to queue goes first, which breaks nothing but fairness.
2. A holder that waits for the waiter's work lends it the lock.
3. A waiter goes in beside holders that cannot move until it has left. That warns, unless they only read or the lock
   nests.
4. If that would let someone into an explicit block, the request that closed the cycle gets a DeadlockError.
"""

from __future__ import annotations

import _thread
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from ftsafe._process.fork import after_fork
from ftsafe._sync.claims import Claim, Tables, Wait
from ftsafe._sync.request import current
from ftsafe._sync.stacks import describe, places

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from typing import Any

POLL = 5.0
"""A wait for other work that gives up sooner, in seconds, is only a look: its caller means to go on beside the work."""
_HARMLESS, _WARNS, _FORBIDDEN = range(3)


class _Graph:
    """`with graph:` takes the one mutex. Leaving it settles what was done, here or by a finalizer meanwhile."""

    def __init__(self) -> None:
        self.mutex = _thread.RLock()
        self.waits: dict[int, Wait] = {}
        self.joins: dict[Wait, bool] = {}
        self.contended: dict[Tables, bool] = {}
        self.departures: deque[Claim] = deque()
        self.may_have_cycle = False

    def __enter__(self) -> None:
        self.mutex.acquire()

    def __exit__(self, *exc_info: object) -> None:
        try:
            while self.departures or self.may_have_cycle:
                while self.departures:
                    claim = self.departures.popleft()
                    watchers, claim.watchers = claim.watchers, None
                    for watcher in watchers or ():
                        if watcher.wait and watcher.wait.blocker is claim:  # or it has moved on, perhaps to a new wait
                            claim.lock.examine(watcher)
                self.may_have_cycle = self._break_a_cycle()
        finally:
            self.mutex.release()

    def recover(self) -> None:
        """Let go of the mutex, and redo the hand-overs that an interruption of this thread may have lost."""
        while self.mutex._is_owned():  # type: ignore[attr-defined]
            self.mutex.release()
        with self:
            for wait in list(self.waits.values()):
                if wait.claim is not None:
                    wait.claim.lock.examine(wait.claim)
            for lock in list(self.contended):
                for claim in list(lock.queue):
                    lock.examine(claim)

    def add(self, wait: Wait) -> None:
        wait.interrupted, self.waits[wait.thread] = self.waits.get(wait.thread), wait
        if wait.claim is None:
            self.joins[wait] = True
        self.may_have_cycle = True

    def remove(self, wait: Wait) -> None:
        self.joins.pop(wait, None)
        if self.waits.get(wait.thread) is wait:
            if wait.claim:
                wait.seconds = monotonic() - wait.began
                wait.claim.lock.counters.add(waits=1, seconds_waited=wait.seconds)
            outer = wait.interrupted
            if outer and (outer in self.joins or (outer.claim and outer.claim.wait)):
                self.waits[wait.thread] = outer
            else:
                del self.waits[wait.thread]

    def _break_a_cycle(self) -> bool:
        # Only a thread that is waited for can be on a cycle, and few of those who wait are.
        held: dict[Any, list[Claim]] = {}
        moving: dict[Tables, list[Claim]] = {lock: [] for lock in self.contended}
        for lock in moving:
            for holder in list(lock.holders):
                node = node_of(holder)
                (held.setdefault(node, []) if node in self.waits else moving[lock]).append(holder)
        if not held:
            return False
        joined = {thread for join in self.joins for thread in awaited_by(join)}
        suspects = [self.waits[thread] for thread in {*held, *joined} if thread in self.waits]

        ways_out = []
        for wait in sorted(suspects, key=lambda wait: -wait.number):
            if wait.claim is None or any(map(wait.claim.is_blocked_by, moving[wait.claim.lock])):
                continue
            if any(guest.is_open and node_of(guest) not in self.waits for guest in wait.guests):
                continue
            blockers, stuck = list(wait.claim.blockers()), _waiting_for(wait, suspects, held)
            is_stuck = all if blockers else any
            if is_stuck(node_of(holder) in stuck for holder in blockers or wait.in_the_way()):
                lenders = _waiting_for(wait, [join for join in suspects if join.claim is None], held)
                harm = max((_harm(wait, holder, lenders) for holder in blockers), default=_HARMLESS)
                passed = tuple(each for each in blockers if each.thread not in lenders)
                ways_out.append((harm, wait, blockers, passed, list(stuck.values())))
                if harm == _HARMLESS:
                    break
        if ways_out:
            self._take(*min(ways_out, key=lambda way: way[0]))
        return bool(ways_out)

    def _take(self, harm: int, wait: Wait, blockers: list[Claim], passed: tuple[Claim, ...], cycle: list[Wait]) -> None:
        claim, wait.passed = wait.claim, passed
        if harm == _FORBIDDEN:
            advice = "Take locks in one order everywhere, and name every model in one ftsafe.exclusive()."
            wait.error = _report("Requests are waiting for each other.", advice, cycle)
            claim.lock.dequeue(claim)
            self.departures.append(claim)
            return
        if harm == _WARNS:
            problem = f"{claim.what} runs in the middle of {blockers[0].what}, since neither can wait for the other."
            wait.warning = _report(problem, "Do not nest them in opposite orders or hold them across an await.", cycle)
        if blockers:
            for host in cycle:
                host.guests += (claim,)
            claim.on_close(lambda: departed(claim))  # to look at what is left of the cycle
        let_in(claim, blockers)


def node_of(holder: Claim) -> int | None:
    """Return what stands for a holder in the graph: its thread, unless that goes on while its task awaits a lock."""
    return holder.task if holder.thread not in graph.waits and holder.task in graph.waits else holder.thread


def awaited_by(wait: Wait) -> list[int | None]:
    if wait.claim is None:
        return [work.thread for work in wait.works]
    return list(map(node_of, wait.in_the_way()))


def let_in(claim: Claim, beside: list[Claim]) -> None:
    """Needs the graph's mutex."""
    claim.owned += tuple(beside)
    claim.lock.grant(claim)


def _waiting_for(start: Wait, others: list[Wait], held: dict[Any, list[Claim]]) -> dict[int | None, Wait]:
    """Return, by thread, `start` and those of `others` that cannot end before it does."""
    found, rest = [start], [wait for wait in others if wait is not start]
    for awaited in found:
        held_up = {wait for wait in rest if _waits_for(wait, awaited.thread, held.get(awaited.thread, []))}
        found += held_up
        rest = [wait for wait in rest if wait not in held_up]
    return {wait.thread: wait for wait in found}


def _waits_for(wait: Wait, thread: int, held: list[Claim]) -> bool:
    if wait.claim is None:
        return thread in awaited_by(wait)
    return any(holder.lock is wait.claim.lock and wait.claim.is_blocked_by(holder) for holder in held)


def _harm(wait: Wait, holder: Claim, lenders: dict[int | None, Wait]) -> int:
    # A holder on the waiter's own thread is another task of its event loop, and may move whenever the waiter awaits.
    is_parked = holder.thread != wait.thread
    if holder.thread in lenders if is_parked else holder.is_dormant:
        return _HARMLESS
    if holder.is_explicit or holder.never_stalls:
        return _FORBIDDEN
    return _HARMLESS if holder.mode.only_reads() or (is_parked and holder.lock.nests) else _WARNS


def _report(problem: str, advice: str, cycle: list[Wait]) -> Callable[[], str]:
    stories = []
    for wait in cycle:
        story = "A thread waits for work on another thread"
        if wait.claim is not None:
            holders = ", ".join(dict.fromkeys(holder.what for holder in wait.in_the_way()))
            story = f"{wait.claim.what} waits for {wait.claim.lock.name}, held by {holders}"
        stories.append((story, wait.stack or places(wait.frame)))
    return lambda: "\n".join([f"{problem} {advice}", *(describe(*story) for story in stories)])


def departed(claim: Claim) -> None:
    """A holder has left a lock that has a queue."""
    graph.departures.append(claim)
    if not graph.mutex._is_owned():  # type: ignore[attr-defined]
        with graph:
            pass


@contextmanager
def waiting_for(work: Any, timeout: float | None, *more: Any, raises: bool = False) -> Iterator[None]:
    """Record that this thread waits for the thread `work.thread`, and for those of `more`.

    `raises` says that running out of time is an error. Such a wait is no mere look, however short.
    """
    explicit: list[Any] = [block for block in current() if getattr(block, "is_explicit", False)]
    is_look = timeout is not None and timeout < POLL and not (raises and timeout > 0 and not explicit)
    if is_look or graph.mutex._is_owned():  # type: ignore[attr-defined]
        yield
        return
    wait = Wait(None, sys._getframe(2), (work, *more))
    try:
        with graph:
            graph.add(wait)
        yield
    finally:
        with graph:
            graph.remove(wait)
        for claim in explicit:
            if claim.thread == wait.thread and any(claim in other.owned for other in list(claim.lock.holders)):
                claim.take_back()


graph = _Graph()
orphans: list[Claim] = []
"""In a forked child, the claims of threads that it lacks."""


@after_fork
def _start_afresh() -> None:
    graph.__init__()  # type: ignore[misc]
    while orphans:
        orphans.pop().release()
