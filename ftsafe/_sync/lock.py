"""A lock whose claims belong to requests.

It is fair: a claim waits for every holder and every earlier waiter that it conflicts with, so nobody starves. A
request never waits for its own claims, nor queues behind one that does. Each waiter watches one claim that is in its
way, the nearest, and is looked at again only when that one leaves, so a thousand waiters cost a thousand wake-ups.
Whoever leaves grants the lock before it wakes the waiter, so a newcomer cannot slip in between.

Uncontended, a claim takes no mutex. It first lists itself among the holders and then looks for others, while a waiter
first joins the queue and then reads the holders, so one of the two always sees the other. Assumed atomic: one store,
`pop` or copy of a dict.
"""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable, Iterator
from time import monotonic
from types import FrameType

from ftsafe._errors import DeadlockError, warn
from ftsafe._process.counters import BATCH, counters_of
from ftsafe._process.fork import ForkAware
from ftsafe._sync import stalls, waits
from ftsafe._sync.generators import follow_generator
from ftsafe._sync.modes import EXCLUSIVE, SHARED, Mode
from ftsafe._sync.request import Block, Stack, blocks, current, survives_fork

__all__ = ["EXCLUSIVE", "SHARED", "Claim", "Lock"]
_get_blocks, _set_blocks = blocks.get, blocks.set


class Claim(Block):
    """One entry into a lock. Use it once: in a `with`, or by `acquire` and `release`, which any thread may call."""

    __slots__ = ("_cleanup", "is_open", "lock", "mode", "thread", "what")  # what every entry stores, for speed

    is_inherited = False
    is_explicit = False
    """The user asked for it, so nobody is ever let in beside it."""
    never_stalls = False
    """It stands for a lock that the stock library has too, or for work that is sure to end."""
    deadline = float("inf")
    timeout = 0.0
    """What the caller was given, for the message."""
    owned: Stack = ()
    """The claims that never keep this one out: its request's, and those that they or it were let in beside."""
    strangers: Stack = ()
    """Blocks in the context that handed this work off, but do not own it. It leaves them out until it ends."""
    make_wait: Callable[[Claim, FrameType], waits.Wait] = staticmethod(waits.Wait)
    opener: object = None
    """The task that entered it by `async with`."""
    task: int | None = None
    """What stood in the graph for its task, when that last awaited a lock."""
    is_dormant = False
    """Its task has yet to be told that it was granted."""
    wait: waits.Wait | None = None
    watchers: list[Claim] | None = None
    idleness: stalls.Idleness | None = None

    def __init__(self, lock: Lock, mode: Mode, what: str) -> None:
        self.lock = lock
        self.mode = mode
        self.what = what
        self.thread = _thread.get_ident()
        self.is_open = False
        self._cleanup = ()

    def __enter__(self) -> Claim:
        try:
            self.thread = _thread.get_ident()
            self.acquire()
            follow_generator(self)
        except BaseException:
            self.release()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def acquire(self) -> None:
        """Call `release` afterwards, even if this raises."""
        lock, outer = self.lock, _get_blocks()
        if outer:  # usually just the last claim, now closed
            outer = self._enclosing() if outer[0].is_open or len(outer) > 1 else ()
        self.is_open = True
        if self.mode.is_read:
            lock.holders[self] = monotonic()
            if lock.queue or lock.writers:
                lock.contend(self, outer)
        else:
            lock.writers[self] = lock.holders[self] = monotonic()
            if lock.queue or len(lock.holders) > 1:
                lock.contend(self, outer)
        _set_blocks((self, *outer) if outer else (self,))

    def release(self) -> None:
        lock = self.lock
        self.is_open = False
        since = lock.holders.pop(self, None)
        if lock.writers:
            lock.writers.pop(self, None)
        if lock.queue:
            waits.departed(self)
        if since:
            (hold_times := lock.counters.hold_times).append(monotonic() - since)
            if len(hold_times) > BATCH:
                lock.counters.add_up()
        if self._cleanup:
            self._clean_up()

    def _enclosing(self) -> Stack:
        stack = current()
        if not self.strangers:
            return stack
        self.on_close(lambda: self in _get_blocks() and _set_blocks(stack))
        return tuple(block for block in stack if block not in self.strangers)

    def is_blocked_by(self, other: Claim) -> bool:
        return other is not self and self.mode.conflicts(other.mode) and other not in self.owned

    def blockers(self) -> Iterator[Claim]:
        """Yield the holders that keep this claim out."""
        return filter(self.is_blocked_by, list(self.lock.writers if self.mode.is_read else self.lock.holders))

    def take_back(self) -> None:
        """Wait until the work to which this claim was lent has left the lock."""
        again = Claim(self.lock, self.mode, self.what)
        again.is_explicit = True
        with again:
            pass


class Lock(ForkAware):
    """`name` reads as the object of "waits for". A lock `nests` if a block that runs wholly within the wait of
    another, conflicting one leaves both right, as when each restores what it found.
    """

    def __init__(self, name: str, *, nests: bool = False) -> None:
        self.name = name
        self.nests = nests
        self.counters = counters_of(name)
        self.holders: dict[Claim, float] = {}
        """Each with the time at which it got in."""
        self.writers: dict[Claim, float] = {}
        """The holders that a reader has to look at."""
        self.queue: list[Claim] = []
        super().__init__()

    def hold(self, mode: Mode, what: str, timeout: float | None = None) -> Claim:
        """Return a claim, for a `with`. `what` names it in messages."""
        claim = Claim(self, mode, what)
        if timeout is not None:
            claim.timeout, claim.deadline = timeout, monotonic() + timeout
        return claim

    def acquire(self, mode: Mode, what: str, timeout: float | None = None) -> Claim:
        return self.hold(mode, what, timeout).__enter__()

    def after_fork(self) -> None:
        self.holders = {claim: monotonic() for claim in self.holders}  # see fork
        self.writers, self.queue = {claim: True for claim in self.holders if not claim.mode.is_read}, []
        for claim in list(self.holders):
            claim.watchers = None
            if not survives_fork(claim):
                waits.orphans.append(claim)

    def contend(self, claim: Claim, outer: Stack) -> None:
        """`claim` has listed itself among the holders, and found company."""
        own = [block for block in outer if isinstance(block, Claim)]
        claim.owned = (*own, *{other for block in own for other in block.owned if other.is_open}.difference(own))
        claim.on_close(lambda: setattr(claim, "owned", ()))  # or each claim could keep a chain of earlier ones alive
        if not self.queue and all(other is claim or other in claim.owned for other in list(self.holders)):
            return
        if waits.graph.mutex._is_owned():  # type: ignore[attr-defined]
            self._enter_from_finalizer(claim)
            return
        self._unlist(claim)
        claim.mode = claim.mode.resolved()
        claim.wait = wait = claim.make_wait(claim, sys._getframe(1))
        try:
            with waits.graph:
                waits.graph.departures.append(claim)  # a waiter may have seen it among the holders
                self.queue.append(claim)
                waits.graph.contended[self] = True
            for holder in list(self.writers):
                holder.mode = holder.mode.resolved()
                if holder.mode.is_read:
                    self.writers.pop(holder, None)
            with waits.graph:
                for enclosing in own:
                    enclosing.idleness = None  # its own work is moving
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

    def withdraw(self, claim: Claim) -> None:
        with waits.graph:
            self.dequeue(claim)
            waits.graph.departures.append(claim)

    def examine(self, claim: Claim) -> None:
        """Grant a queued claim, or have it watch what is in its way. Needs the graph's mutex."""
        if (wait := claim.wait) is None:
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
            self.queue.remove(claim)
            if not self.queue:
                del waits.graph.contended[self]
            waits.graph.remove(wait)
            claim.wait = wait.blocker = None
            wait.wake()

    def _unlist(self, claim: Claim) -> None:
        self.holders.pop(claim, None)
        self.writers.pop(claim, None)

    def _queued_against(self, claim: Claim) -> Claim | None:
        queue = self.queue
        held = [other for other in claim.owned if isinstance(other, Claim) and other in self.holders]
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
        claim.mode = claim.mode.resolved()
        for holder in list(self.writers):
            holder.mode = holder.mode.resolved()
        for holder in claim.blockers():
            problem = f"{claim.what} in a finalizer or signal handler cannot wait for {holder.what}"
            if holder.is_explicit or claim.is_explicit:
                raise DeadlockError(problem)
            warn(f"{problem}, and runs beside it. Make the call from ordinary code.")
