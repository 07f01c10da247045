"""Vector clocks. An actor is one line of events in order: a thread, a job in a pool, or a server's request.

Nothing here takes a lock, since a finalizer that ran under it could wait for one of the program's. An actor's clock
is changed only by its own thread, and others see copies. Assumed atomic: one store to a dict, and one copy of it.
"""

from _thread import _local
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from itertools import count
from typing import NamedTuple

from ftsafe._process.interrupts import suppress

Clock = dict[int, int]
"""For each slot, the last time in it that is known to have come before."""

RETIRED_SLOTS = 64
"""How many ended actors are told apart. Older ones' slots are used again, which keeps clocks short for ever."""
MOST_COUNTED = 1000
"""How many requests a summary counts."""

_slots = count()
_retired: deque[tuple[int, Clock]] = deque()


class Place(NamedTuple):
    file: str
    line: int
    function: str


class Channel(dict[int, Clock]):
    """What a lock, a queue or the like passes on: the clock at each slot's last release."""

    is_on = False
    """On the class, because the program's locks outlive the detector, and at the very end this module's globals too."""

    def release(self) -> None:
        if self.is_on:
            current().release(self)

    def acquire(self) -> None:
        if self.is_on:
            current().acquire(self)


class Actor:
    def __init__(self, thread: str, started_at: tuple[Place, ...] = (), *, is_job: bool = False) -> None:
        # Whoever takes a slot over comes after its last owner, so that knowing a time still means knowing all before.
        self.slot, past = _take_a_slot()
        self.clock = {**past, self.slot: past.get(self.slot, 0) + 1}
        self.thread, self.started_at = thread, started_at
        self.is_job = is_job
        """Any of a pool's workers could have run it."""
        self.is_retired = self.is_counted = False
        self.replaced: dict[tuple[int, str], Callable[[], object]] = {}
        """For each global that it has stored, what it found there."""
        self.seen: dict[int, dict[str, object]] = {}
        """The reads that it has recorded since its last release, by the id of what was read."""

    def release(self, channel: Channel) -> None:
        channel[self.slot] = self.clock.copy()
        self.clock[self.slot] += 1
        self.seen = {}

    def acquire(self, channel: Channel) -> None:
        for slot, other in channel.copy().items():
            if self.clock.get(slot, 0) < other[slot]:
                self._merge(other)

    def follow(self, other: "Actor") -> None:
        """Come after all that `other`, which runs on this thread too, has done so far."""
        other.release(channel := Channel())
        self.acquire(channel)

    def retire(self, channel: Channel) -> None:
        if not self.is_retired:
            self.is_retired = True
            self.release(channel)
            _retired.append((self.slot, self.clock.copy()))

    def knows(self, slot: int, time: int) -> bool:
        return self.clock.get(slot, 0) >= time

    def _merge(self, other: Clock) -> None:
        clock = self.clock
        for slot, time in other.items():
            if clock.get(slot, 0) < time:
                clock[slot] = time


def _take_a_slot() -> tuple[int, Clock]:
    if len(_retired) > RETIRED_SLOTS:
        with suppress(IndexError):  # others were quicker
            return _retired.popleft()
    return next(_slots), {}


class Line:
    """What one thread is doing."""

    def __init__(self, own: Actor, ended: Channel, *, is_watched: bool = True) -> None:
        self.own = self.running = own
        self.ended = ended
        """Gets its jobs and requests as they end, and at last the thread itself."""
        self.is_watched = is_watched
        """False for a thread that C code started: nothing shows what it comes after, or who waits for it."""
        self.key = object()

    def __del__(self) -> None:
        if self.ended.is_on and not self.is_watched:
            self.own.retire(self.ended)


_this_thread = _local()
served: ContextVar[tuple[Actor, object] | None] = ContextVar("ftsafe served request", default=None)
"""The server's request that a task belongs to, and the key of its loop's line."""


def line() -> Line:
    try:
        found: Line = _this_thread.line
    except AttributeError:
        found = _this_thread.line = Line(Actor("a thread that C code started"), Channel(), is_watched=False)
    return found


def begin_line(own: Actor, ended: Channel) -> None:
    _this_thread.line = Line(own, ended)


def end_line() -> None:
    """Its slot may be another's by the time that this thread's finalizers run."""
    del _this_thread.line


def current() -> Actor:
    here: Line = getattr(_this_thread, "line", None) or line()
    request = served.get()
    if request is None or request[1] is not here.key or request[0].is_retired:
        return here.running
    request[0].follow(here.running)  # it may have heard from its loop through anything, even a plain variable
    return request[0]
