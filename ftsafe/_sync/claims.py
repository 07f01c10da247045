"""The records of the lock manager: a lock's tables, a claim on it, and a wait.

Uncontended, a claim takes no mutex. It first lists itself among the holders and then looks for others, while a waiter
first joins the queue and then reads the holders, so one of the two always sees the other. Assumed atomic: one store,
`pop` or copy of a dict.
"""

from __future__ import annotations

import _thread
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from time import monotonic
from types import FrameType

from ftsafe._errors import DeadlockError, log, warn
from ftsafe._process.counters import BATCH, counters_of
from ftsafe._process.fork import ForkAware
from ftsafe._process.interrupts import is_interruption
from ftsafe._sync.generators import follow_generator
from ftsafe._sync.modes import Mode
from ftsafe._sync.request import Block, Stack, blocks, current

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from typing import Any

_get_blocks, _set_blocks = blocks.get, blocks.set
_numbers = count()


class Tables(ForkAware):
    """Who holds a lock and who waits for it. `lock.Lock` has the steps that need the wait-for graph."""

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

    def contend(self, claim: Claim, outer: Stack) -> None:
        raise NotImplementedError

    def departed(self, claim: Claim) -> None:
        raise NotImplementedError

    def withdraw(self, claim: Claim) -> None:
        raise NotImplementedError

    def recover(self, claim: Claim) -> None:
        raise NotImplementedError

    def examine(self, claim: Claim) -> None:
        raise NotImplementedError

    def grant(self, claim: Claim) -> None:
        raise NotImplementedError

    def dequeue(self, claim: Claim) -> None:
        raise NotImplementedError


class Wait:
    """A thread that waits: for its `claim`, or for `works`, each of which has the `thread` that it is on or None."""

    is_for_a_task = False
    stack: Any = None
    blocker: Claim | None = None
    error: Callable[[], str] | None = None
    warning: Callable[[], str] | None = None
    """Both are functions because formatting a stack imports and reads files, which the mutex does not allow."""
    guests: tuple[Claim, ...] = ()
    """The claims that were let in because this thread could not move. It stays put while they run."""
    passed: tuple[Claim, ...] = ()
    """The holders that it went in beside because they were waiting for its request to leave."""
    interrupted: Wait | None = None
    """The wait of the same thread that a finalizer or signal handler interrupted to make this one."""

    def __init__(self, claim: Any, frame: FrameType | None, works: Iterable[Any] = ()) -> None:
        self.claim: Claim = claim
        self.frame = frame
        self.works = works
        self.began, self.seconds = monotonic(), 0.0
        self.thread, self.number = _thread.get_ident(), next(_numbers)
        self._alarm = _thread.allocate_lock()  # looked up now, since gevent replaces it
        self._alarm.acquire()

    def may_pass(self, holder: Claim) -> bool:
        """Called under the manager's mutex."""
        return False

    def next_pause(self, interval: float) -> float:
        claim = self.claim
        if (left := claim.deadline - monotonic()) <= 0:
            message = f"{claim.what} waited {claim.timeout:g} s for {claim.lock.name}, which others kept"
            self.fail(TimeoutError(message), "timeout")
        return min(left, interval)

    def conclude(self) -> None:
        if self.error:
            self.fail(DeadlockError(self.error()), "deadlock")
        if self.warning:
            warn(self.warning())
        if self.seconds:  # logged after the block, because a handler is the user's code and may need the lock
            message = f"{self.claim.what} waited {self.seconds:.3f} s for {self.claim.lock.name}"
            (self.claim.part_of or self.claim).on_close(lambda: log("wait", message))

    def fail(self, error: Exception, event: str) -> None:
        self.claim.lock.counters.add(**{f"{event}s": 1})
        log(event, str(error))
        try:
            raise error
        finally:
            del error  # its traceback holds this frame, and through it the caller's tensors

    def sleep(self, seconds: float) -> None:
        self._alarm.acquire(timeout=seconds if seconds < _thread.TIMEOUT_MAX else -1)

    def wake(self) -> None:
        if self._alarm.locked():
            self._alarm.release()

    def in_the_way(self) -> list[Claim]:
        """Return the holders that keep the claim out or, if it only has to queue, those that hold the queue up."""
        claim, lock = self.claim, self.claim.lock
        return list(claim.blockers()) or [
            holder
            for holder in list(lock.holders)
            if holder not in claim.owned or any(waiter.is_blocked_by(holder) for waiter in lock.queue)
        ]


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
    make_wait: Callable[[Claim, FrameType], Wait] = staticmethod(Wait)
    part_of: Claim | None = None
    """For an upgrade, the claim that it widens."""
    opener: object = None
    """The task that entered it by `async with`."""
    task: int | None = None
    """What stood in the graph for its task, when that last awaited a lock."""
    is_dormant = False
    """Its task has yet to be told that it was granted."""
    wait: Wait | None = None
    watchers: list[Claim] | None = None
    idleness: Any = None
    """What `stalls` has seen of this holder. Whoever knows that its work has moved sets it to None."""
    advice = ""
    """Why it needs the lock, and what else could be done, for messages."""

    def __init__(self, lock: Tables, mode: Mode, what: str) -> None:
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
        except BaseException as error:
            self.abandon(error)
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
            lock.departed(self)
        if since:
            (hold_times := lock.counters.hold_times).append(monotonic() - since)
            if len(hold_times) > BATCH:
                lock.counters.add_up()
        if self._cleanup:
            self._clean_up()

    def abandon(self, error: BaseException) -> None:
        """`release` after an exception, which may have cut `acquire` or `release` itself short at any point."""
        if is_interruption(error):
            self.lock.recover(self)
        self.release()

    def abandon_inner_claims(self, error: BaseException) -> None:
        """Release what this thread has claimed since, on any lock. A `with` does not guard its own two ends."""
        if is_interruption(error) and (began := self.lock.holders.get(self)):
            for lock in (each() for each in ForkAware.living.copy().values()):
                for claim, since in lock.holders.copy().items() if isinstance(lock, Tables) else ():
                    if claim.thread == self.thread and since >= began and claim is not self and not claim.is_explicit:
                        claim.abandon(error)

    def passes(self, holder: Claim) -> bool:
        """Say whether a holder whose mode conflicts is known to touch none of the same state."""
        return (wait := self.wait) is not None and wait.may_pass(holder)

    def may_work_for(self, holder: Claim) -> bool:
        """Say whether a holder may be waiting for this claim's work. If so, it does not queue for the same holder."""
        return False

    def shrink(self) -> bool:
        """Give up whatever was taken only as a precaution, and say whether there was any."""
        return False

    def _enclosing(self) -> Stack:
        stack = current()
        if not self.strangers:
            return stack
        self.on_close(lambda: self in _get_blocks() and _set_blocks(stack))
        return tuple(block for block in stack if block not in self.strangers)

    def is_blocked_by(self, other: Claim) -> bool:
        return (
            other is not self and self.mode.conflicts(other.mode) and other not in self.owned and not self.passes(other)
        )

    def blockers(self) -> Iterator[Claim]:
        """Yield the holders that keep this claim out."""
        return filter(self.is_blocked_by, list(self.lock.writers if self.mode.is_read else self.lock.holders))

    def take_back(self) -> None:
        """Wait until the work to which this claim was lent has left the lock."""
        again = Claim(self.lock, self.mode, self.what)
        again.is_explicit = True
        with again:
            pass
