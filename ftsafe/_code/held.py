"""The program's own locks that a thread holds, read from the blocks that its frames are in."""

import sys
import threading
from types import FrameType
from typing import Any

from ftsafe._code.bytecode import read
from ftsafe._code.resolver import value_of

_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())
_SEMAPHORES = (threading.Semaphore, threading.BoundedSemaphore)


def mutex_behind(value: Any) -> Any:
    """Return a lock or a semaphore itself, or a Condition's lock, or None."""
    if issubclass(type(value), threading.Condition):
        value = getattr(vars(value).get("acquire"), "__self__", None)
    return value if type(value) in (_LOCK, _RLOCK, *_SEMAPHORES) else None


def is_exclusive(mutex: Any) -> bool:
    """A semaphore may let others in too."""
    return type(mutex) not in _SEMAPHORES


def is_locked(mutex: Any) -> bool:
    return type(mutex) in _SEMAPHORES or bool(mutex.locked() if type(mutex) is _LOCK else mutex._is_owned())


def held_by_callers() -> list[Any]:
    """Return the mutexes that this thread has taken in any of its frames, those outside the call included."""
    found = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("ftsafe._"):
            found += [mutex_behind(value_of(each, frame)) for each in read(frame.f_code).locks_at(frame.f_lasti)]
        frame = frame.f_back
    return [mutex for mutex in found if mutex is not None and is_locked(mutex)]
