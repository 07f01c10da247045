"""Admission to models: a claim goes in when nothing that it touches is being written, or the reverse.

One table serves every model, because models overlap: they nest, and share layers and configs. A claim gets all that
it needs at once, so there is no order of locks to get wrong, and the table can see who waits for whom.

Guarantees:

- Phase-fair. A claim waits behind earlier ones that it conflicts with, except that the readers whom a writer kept
  waiting all go in when it leaves. Neither side starves.
- A claim never waits for one that encloses it, nor behind one that is waiting for those.
- Where nested claims would wait for each other for ever, as when two readers both come to write, one goes ahead
  while the others stay parked. An explicit claim is never passed: that raises instead.
- A holder may be waiting for a thread that we cannot trace to it. If all that a claim waits for has been idle for
  QUEUE_PATIENCE it stops queueing behind others, after KIN_PATIENCE it trusts its `possible_parent`, and after
  HOLDER_PATIENCE it goes in with a warning.

What a claim needs is worked out outside the mutex, and only once a second thread is here.
"""

import time
import warnings
from _thread import RLock, allocate_lock, get_ident
from collections.abc import Set
from threading import local
from typing import NamedTuple

from ftsafe._errors import FtsafeWarning
from ftsafe._process.fork import ForkAware, renewed

QUEUE_PATIENCE = 2.0
KIN_PATIENCE = 5.0
HOLDER_PATIENCE = 120.0
_GLANCE = 0.25


class Needs(NamedTuple):
    reads: Set[int]
    """Includes `writes`."""
    writes: Set[int]


class _ThreadClock(local):
    def __init__(self) -> None:
        # Asked by the thread itself: asking about one that has ended is undefined behaviour.
        self.id = time.pthread_getcpuclockid(get_ident()) if hasattr(time, "pthread_getcpuclockid") else None


_clock = _ThreadClock()


class Claim:
    is_explicit = False
    """The user asked for it, so nobody passes it and it passes no running thread."""
    possible_parent: "Claim | None" = None
    """The claim that handed this work off, where it may as well be a request of its own."""
    _needs: Needs | None = None

    def __init__(self, parent: "Claim | None") -> None:
        self.parent = parent
        self.thread = get_ident()
        self.clock = _clock.id

    def assess(self) -> Needs:
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    @property
    def needs(self) -> Needs:
        if self._needs is None:
            self._needs = self.assess()
        return self._needs

    def conflicts_with(self, other: "Claim") -> bool:
        mine, theirs = self.needs, other.needs
        return not (mine.writes.isdisjoint(theirs.reads) and theirs.writes.isdisjoint(mine.reads))

    def is_within(self, other: "Claim") -> bool:
        outer: Claim | None = self
        while outer is not None and outer is not other:
            outer = outer.parent
        return outer is other or self.thread == other.thread


class _Wait:
    def __init__(self) -> None:
        self.skips_queue = False
        self.passed: Claim | None = None
        """A parked writer that this claim has passed, or could not."""
        self.alarm = allocate_lock()
        self.alarm.acquire()


class Turnstile(ForkAware):
    def __init__(self) -> None:
        super().__init__()
        self._mutex = RLock()
        self._inside: list[Claim] = []
        self._queue: dict[Claim, _Wait] = {}
        self.changes = 0
        """How many explicit blocks have ended. Each may have changed a model."""

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def inside(self) -> list[Claim]:
        return self._inside.copy()

    def enter(self, claim: Claim, timeout: float | None = None) -> None:
        """Wait for the claim's turn. Call `leave` afterwards, even if this raises."""
        with self._mutex:
            if not self._inside and not self._queue:
                self._inside.append(claim)
                return
        while True:
            changes = self.changes
            if (wait := self._join(claim)) is not None:
                self._sit_out(claim, wait, timeout)
            if changes == self.changes or (needs := claim.assess()) == claim.needs:
                return
            self.leave(claim)  # an explicit block has changed the model since it was surveyed
            claim._needs = needs

    def leave(self, claim: Claim) -> None:
        with self._mutex:
            if claim in self._inside:
                self._inside.remove(claim)
                self.changes += claim.is_explicit
                for waiter, wait in self._queue.copy().items():
                    wait.skips_queue |= not waiter.needs.writes and waiter.conflicts_with(claim)
            else:
                self._queue.pop(claim, None)
            if self._queue:
                self._admit()

    def after_fork(self) -> None:
        self._mutex = renewed(self._mutex)
        self._queue = {}
        self._inside = [claim for claim in self._inside if claim.thread == get_ident()]

    def _join(self, claim: Claim) -> _Wait | None:
        """Go in, or take a place in the queue."""
        while True:
            with self._mutex:
                is_alone = not self._queue and all(other.thread == claim.thread for other in self._inside)
                unknown = [other for other in (claim, *self._inside) if other._needs is None]
                if is_alone or not (unknown or self._queue or self._holders_against(claim)):
                    self._inside.append(claim)
                    return None
                if not unknown:
                    wait = self._queue[claim] = _Wait()
                    self._admit()
                    return wait
            for other in unknown:
                other.needs  # noqa: B018

    def _sit_out(self, claim: Claim, wait: _Wait, timeout: float | None) -> None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        idleness, has_warned = _Idleness(), False
        while not wait.alarm.acquire(timeout=max(0, min(_GLANCE, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{claim.describe()} waited {timeout:g} s for other threads to leave the model")
            with self._mutex:
                awaited = self._awaited_by(claim)
                idle = idleness.of([other for other in self._inside if any(map(other.is_within, awaited))])
                wait.skips_queue |= idle >= QUEUE_PATIENCE
                if idle >= KIN_PATIENCE:
                    claim.parent = claim.possible_parent or claim.parent
                self._admit()
                if claim not in self._queue or idle < HOLDER_PATIENCE or has_warned:
                    continue
                if gives_up := not any(other.is_explicit for other in (claim, *awaited)):
                    self._wake(claim, is_admitted=True)
            has_warned = True
            _warn(
                f"{claim.describe()} has waited {idle:.0f} s for a thread that is idle inside the model, and "
                f"{'now runs beside it' if gives_up else 'goes on waiting'}. If that thread is waiting for this one, "
                "wrap the work that it hands over in ftsafe.carry()."
            )
        if wait.passed is not None:
            problem = f"{claim.describe()} and {wait.passed.describe()} in another thread are waiting for each other"
            if wait.passed.is_explicit:
                raise RuntimeError(f"{problem}: name every model that the block uses in one ftsafe.exclusive()")
            _warn(f"{problem}, so the first runs in the middle of the second")

    def _admit(self) -> None:
        for claim, _ in sorted(self._queue.items(), key=lambda item: not item[1].skips_queue):
            if claim in self._queue and not self._holders_against(claim) and not self._queued_against(claim):
                self._wake(claim, is_admitted=True)
        # Only a claim that is inside another can close a circle. Passing readers does no harm, so try that first.
        circles = [(claim, holders) for claim in list(self._queue) if (holders := self._stuck_on(claim))]
        if circles:
            claim, holders = min(circles, key=lambda circle: max(map(_harm_in_passing, circle[1])))
            worst = max(holders, key=_harm_in_passing)
            self._queue[claim].passed = worst if _harm_in_passing(worst) else None
            self._wake(claim, is_admitted=not worst.is_explicit)

    def _wake(self, claim: Claim, *, is_admitted: bool) -> None:
        if is_admitted:
            self._inside.append(claim)
        self._queue.pop(claim).alarm.release()

    def _holders_against(self, claim: Claim) -> list[Claim]:
        return [other for other in self._inside if claim.conflicts_with(other) and not claim.is_within(other)]

    def _ahead_of(self, claim: Claim) -> list[Claim]:
        if self._queue[claim].skips_queue:
            return []
        queue = list(self._queue)
        return [other for other in queue[: queue.index(claim)] if claim.conflicts_with(other)]

    def _queued_against(self, claim: Claim) -> bool:
        is_nested = self._is_nested(claim)
        return any(not (is_nested and claim in self._awaited_by(other)) for other in self._ahead_of(claim))

    def _is_nested(self, claim: Claim) -> bool:
        return any(map(claim.is_within, self._inside))

    def _stuck_on(self, claim: Claim) -> list[Claim]:
        """Return the holders that keep `claim` out, if every one of them is itself waiting for it."""
        holders = self._holders_against(claim) if self._is_nested(claim) else []
        return holders if all(claim in self._awaited_by(holder) for holder in holders) else []

    def _awaited_by(self, claim: Claim) -> set[Claim]:
        """Return the claims that must move before `claim` can, directly or through others."""
        found: set[Claim] = set()
        pending = [claim]
        for waiting in pending:
            if waiting in self._queue:
                awaited = {*self._holders_against(waiting), *self._ahead_of(waiting)}
            else:
                awaited = {other for other in self._queue if other.is_within(waiting)}
            pending += awaited - found
            found |= awaited
        return found


def _harm_in_passing(claim: Claim) -> int:
    return 2 if claim.is_explicit else bool(claim.needs.writes)


class _Idleness:
    """For how long the same claims have been inside while their threads used next to no processor time."""

    def __init__(self) -> None:
        self._claims: list[Claim] = []
        self._since = self._spent = 0.0

    def of(self, claims: list[Claim]) -> float:
        now, spent = time.monotonic(), sum(_processor_time(claim.clock) for claim in claims)
        if claims != self._claims or spent - self._spent > 0.01 * (now - self._since):
            self._claims, self._since, self._spent = claims, now, spent
        return now - self._since


def _processor_time(clock: int | None) -> float:
    try:
        return 0 if clock is None else time.clock_gettime(clock)
    except OSError:  # the thread has ended, or this is a forked child
        return 0


def _warn(message: str) -> None:
    warnings.warn(message, FtsafeWarning, stacklevel=2)


turnstile = Turnstile()
