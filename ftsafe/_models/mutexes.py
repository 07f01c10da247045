"""The program's own locks, as far as watched code takes them.

They matter twice. State that is touched only under one needs no turn. And a call that waits for its turn may hold one
that the call in its way is about to take, as in double-checked locking. That wait then goes into the wait-for graph.
"""

import sys
import threading
from _thread import get_ident
from types import FrameType
from typing import Any, NamedTuple

from ftsafe._code.bytecode import read
from ftsafe._code.resolver import value_of
from ftsafe._overrides.propagation import Work
from ftsafe._sync.claims import Wait
from ftsafe._sync.waits import graph

_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())
TAKING, LEAVING = ("acquire", "__enter__"), ("release", "__exit__")
_SECONDS_BETWEEN_LOOKS = 0.005


class Taken(NamedTuple):
    """Recorded just before a wait without a time limit. So its thread has the mutex, or cannot move until it does."""

    thread: int
    mutex: Any
    name: str


def mutex_behind(value: Any) -> Any:
    """Return a lock itself, or a Condition's, or None."""
    if issubclass(type(value), threading.Condition):
        value = getattr(vars(value).get("acquire"), "__self__", None)
    return value if type(value) in (_LOCK, _RLOCK) else None


def leave(taken: list[Taken], mutex: Any = None, name: str = "") -> None:
    thread = get_ident()
    for each in reversed(taken.copy()):
        if each.thread == thread and (each.mutex is mutex or (mutex is None and each.name == name)):
            taken.remove(each)
            return


def held(taken: list[Taken]) -> list[Taken]:
    """Return those that the calling thread holds."""
    thread = get_ident()
    return [each for each in taken.copy() if each.thread == thread and _is_locked(each.mutex)]


def _is_locked(mutex: Any) -> bool:
    return bool(mutex.locked() if type(mutex) is _LOCK else mutex._is_owned())


def _held_by_callers() -> list[Any]:
    """Return the mutexes that this thread has taken in any of its frames, those outside the call included."""
    found = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("ftsafe._"):
            found += [mutex_behind(value_of(each, frame)) for each in read(frame.f_code).locks_at(frame.f_lasti)]
        frame = frame.f_back
    return [mutex for mutex in found if mutex is not None and _is_locked(mutex)]


class WaitWithMutexes(Wait):
    """A call's wait for the model lock. It puts those who wait for its thread's mutexes into the graph."""

    taken: list[Taken]
    _held: list[Any] | None = None

    def sleep(self, seconds: float) -> None:
        if self._held is None:
            self._held = [*(each.mutex for each in held(self.taken)), *_held_by_callers()]
        if not self._held:
            super().sleep(seconds)
            return
        others = [each for holder in list(self.claim.lock.holders) for each in list(getattr(holder, "mutexes", ()))]
        joins = []
        try:
            with graph:
                for thread in {each.thread for each in others if each.mutex in self._held} - graph.waits.keys():
                    joins.append(join := Wait(None, None, [Work(self.thread)]))
                    join.thread = thread
                    graph.add(join)
            super().sleep(min(seconds, _SECONDS_BETWEEN_LOOKS))
        finally:
            with graph:
                for join in joins:
                    graph.remove(join)
