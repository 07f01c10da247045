"""A lock whose claims belong to requests.

It is fair: a claim waits for every holder and every earlier waiter that it conflicts with, so nobody starves. A
request never waits for its own claims, nor queues behind one that does. Each waiter watches one claim that is in its
way, the nearest, and is looked at again only when that one leaves, so a thousand waiters cost a thousand wake-ups.
Whoever leaves grants the lock before it wakes the waiter, so a newcomer cannot slip in between.
"""

from __future__ import annotations

import sys
from time import monotonic

from ftsafe._errors import DeadlockError, warn
from ftsafe._process.fork import LeafLock, held_by
from ftsafe._sync import stalls, waits
from ftsafe._sync.claims import Claim, Tables
from ftsafe._sync.modes import EXCLUSIVE, SHARED, Mode
from ftsafe._sync.request import Stack, survives_fork

__all__ = ["EXCLUSIVE", "SHARED", "Claim", "Lock"]


class Lock(Tables):
    """`name` reads as the object of "waits for". A lock `nests` if a block that runs wholly within the wait of
    another, conflicting one leaves both right, as when each restores what it found.
    """

    def hold(self, mode: Mode, what: str, timeout: float | None = None) -> Claim:
        """Return a claim, for a `with`. `what` names it in messages."""
        claim = Claim(self, mode, what)
        if timeout is not None:
            claim.timeout, claim.deadline = timeout, monotonic() + timeout
        return claim

    def acquire(self, mode: Mode, what: str, timeout: float | None = None) -> Claim:
        return self.hold(mode, what, timeout).__enter__()

    def after_fork(self) -> None:
        self.holders = dict.fromkeys(held_by(self.holders, Claim), monotonic())
        self.writers, self.queue = {claim: True for claim in self.holders if not claim.mode.is_read}, []
        for claim in list(self.holders):
            claim.watchers = None
            if not survives_fork(claim):
                waits.orphans.append(claim)

    def contend(self, claim: Claim, outer: Stack) -> None:
        """`claim` has listed itself among the holders, and found company."""
        if not (outer or self._meets_anyone(claim)):  # the usual case among threads with models of their own
            return
        own = [block for block in outer if isinstance(block, Claim)]
        claim.owned = (*own, *{other for block in own for other in block.owned if other.is_open}.difference(own))
        claim.on_close(lambda: setattr(claim, "owned", ()))  # or each claim could keep a chain of earlier ones alive
        for enclosing in own:
            enclosing.idleness = None  # its own work is moving
        if not self._meets_anyone(claim):
            return
        if waits.graph.mutex._is_owned():  # type: ignore[attr-defined]
            self._enter_from_finalizer(claim)
            return
        self._unlist(claim)
        wait = claim.make_wait(claim, sys._getframe(1))
        try:
            with waits.graph:
                waits.graph.departures.append(claim)  # a waiter may have seen it among the holders
                claim.wait = wait  # under the mutex, or it could be granted before it is in the queue
                self.queue.append(claim)
                waits.graph.contended[self] = True
            self._complete_modes(claim)  # for those who came in meanwhile
            with waits.graph:
                self.examine(claim)
                if claim.wait and claim.deadline > wait.began:  # one that only tries is never stuck
                    waits.graph.add(wait)
            while claim.wait and not wait.is_for_a_task:
                wait.sleep(wait.next_pause(stalls.interval(wait)))
                if claim.wait:
                    stalls.check(wait)
        except BaseException:
            self.withdraw(claim)
            raise
        if not wait.is_for_a_task:
            wait.conclude()

    def _meets_anyone(self, claim: Claim) -> bool:
        """Say, without the mutex, whether a holder or a waiter conflicts with a claim that has listed itself."""
        # The queue first: a waiter that is granted joins the holders before it leaves the queue.
        queue, mode = self.queue.copy(), claim.mode
        for other in (*(self.writers if mode.is_read else self.holders).copy(), *queue):
            if other is not claim and other not in claim.owned and not (mode.is_read and other.mode.is_read):
                mode.complete()
                other.mode.complete()
                if mode.conflicts(other.mode):
                    return True
        return False

    def _complete_modes(self, claim: Claim) -> None:
        for holder in list(self.writers if claim.mode.is_read else self.holders):
            holder.mode.complete()

    def departed(self, claim: Claim) -> None:
        waits.departed(claim)

    def recover(self, claim: Claim) -> None:
        """An interruption has stopped this thread somewhere in the manager. Finish whatever it was doing."""
        LeafLock.release_all()
        waits.graph.recover()
        self.withdraw(claim)

    def withdraw(self, claim: Claim) -> None:
        with waits.graph:
            self.dequeue(claim)
            waits.graph.departures.append(claim)

    def examine(self, claim: Claim) -> None:
        """Grant a queued claim, or have it watch what is in its way. Needs the graph's mutex."""
        if (wait := claim.wait) is None:
            return
        if claim in self.holders:  # an interruption cut its grant short
            self.dequeue(claim)
            return
        wait.blocker = blocker = self._queued_against(claim) or next(claim.blockers(), None)
        if blocker is None:
            self.grant(claim)
            return
        blocker.watchers = blocker.watchers or []
        blocker.watchers.append(claim)
        if stalls.has_stalled(blocker):
            wait.wake()

    def grant(self, claim: Claim) -> None:
        """Let a queued claim in, beside whoever is there. Needs the graph's mutex."""
        if claim.wait:
            if not claim.mode.is_read:
                self.writers[claim] = True
            self.holders[claim] = monotonic()
            self.dequeue(claim)

    def dequeue(self, claim: Claim) -> None:
        if wait := claim.wait:
            if claim in self.queue:  # or an interruption came first
                self.queue.remove(claim)
            if not self.queue:
                waits.graph.contended.pop(self, None)
            waits.graph.remove(wait)
            claim.wait = wait.blocker = None
            wait.wake()

    def _unlist(self, claim: Claim) -> None:
        self.holders.pop(claim, None)
        self.writers.pop(claim, None)

    def _queued_against(self, claim: Claim) -> Claim | None:
        queue = self.queue
        if not queue or (queue[-1] is not claim and claim not in queue):  # an interruption has cut its `dequeue` short
            return None
        held = [other for other in claim.owned if isinstance(other, Claim) and other in self.holders]
        held += filter(claim.may_work_for, list(self.holders)) if len(queue) > 1 else ()
        for position in reversed(range(len(queue) - 1 if queue[-1] is claim else queue.index(claim))):
            earlier = queue[position]
            if claim.is_blocked_by(earlier):
                if not any(map(earlier.is_blocked_by, held)):
                    return earlier
                continue
            # A run of readers need not be walked: what is in the way of one is in the way of the next.
            beyond = None if held or earlier.wait is None else earlier.wait.blocker
            # Unless it has since queued behind this claim, and so waits for it.
            is_ahead = beyond in self.holders or (beyond and beyond.wait and beyond in queue[:position])
            if beyond and is_ahead and claim.is_blocked_by(beyond):
                return beyond
        return None

    def _enter_from_finalizer(self, claim: Claim) -> None:
        """A finalizer or signal handler that interrupts the manager itself cannot wait: nobody could wake it."""
        for holder in claim.blockers():
            problem = f"{claim.what} in a finalizer or signal handler cannot wait for {holder.what}"
            if holder.is_explicit or claim.is_explicit:
                raise DeadlockError(problem)
            warn(f"{problem}, and runs beside it. Make the call from ordinary code.")
