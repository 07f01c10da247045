"""The program's own locks, as far as watched code takes them.

They matter twice. State that is touched only under one needs no turn. And a call that waits for its turn may hold one
that the call in its way is about to take, as in double-checked locking. That wait then goes into the wait-for graph.
"""

import sys
import threading
from _thread import get_ident
from inspect import CO_GENERATOR
from time import monotonic
from types import CodeType, FrameType, FunctionType, MethodDescriptorType, MethodType
from typing import Any, NamedTuple

from ftsafe._code.bytecode import read
from ftsafe._code.resolver import value_of
from ftsafe._overrides.propagation import Work
from ftsafe._sync.claims import Wait
from ftsafe._sync.waits import graph

_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())
TAKING, LEAVING = ("acquire", "__enter__"), ("release", "__exit__")
_SEMAPHORES = (threading.Semaphore, threading.BoundedSemaphore)
_SECONDS_BETWEEN_LOOKS = 0.005
WAITS = {"get", "put", "wait", "wait_for", "join", "result", "recv", "send"}
"""The methods of queues, barriers, futures and pipes that may wait for another thread."""


class Taken(NamedTuple):
    """Recorded just before a wait. So its thread has the mutex or cannot move, until the wait's deadline at least."""

    thread: int
    mutex: Any
    names: tuple[str, ...]
    """What the code calls it, and the context manager that took it, if one did."""
    deadline: float = float("inf")


def note_taking(taken: list[Taken], mutex: Any, name: str, code: CodeType, timeout: float = -1) -> None:
    names = (name, code.co_name) if code.co_flags & CO_GENERATOR else (name,)
    taken.append(Taken(get_ident(), mutex, names, monotonic() + timeout if timeout >= 0 else float("inf")))


def mutex_behind(value: Any) -> Any:
    """Return a lock or a semaphore itself, or a Condition's lock, or None."""
    if issubclass(type(value), threading.Condition):
        value = getattr(vars(value).get("acquire"), "__self__", None)
    return value if type(value) in (_LOCK, _RLOCK, *_SEMAPHORES) else None


def is_a_wait(callee: Any) -> bool:
    function: Any = callee.__func__ if type(callee) is MethodType else callee
    if type(function) not in (FunctionType, MethodDescriptorType) or function.__name__ not in WAITS:
        return False
    home = getattr(function, "__objclass__", function).__module__
    return str(home).startswith(("threading", "queue", "_queue", "concurrent.", "multiprocessing.", "_socket"))


def leave(taken: list[Taken], mutex: Any = None, name: str = "") -> None:
    thread = get_ident()
    for each in reversed(taken.copy()):
        if each.thread == thread and (each.mutex is mutex or (mutex is None and each.names[0] == name)):
            taken.remove(each)
            return


def held(taken: list[Taken]) -> list[Taken]:
    """Return the locks that the calling thread holds. A semaphore may let others in too."""
    return [each for each in _own(taken) if type(each.mutex) not in _SEMAPHORES]


def _own(taken: list[Taken]) -> list[Taken]:
    thread, now = get_ident(), monotonic()
    return [each for each in taken.copy() if each.thread == thread and now < each.deadline and _is_locked(each.mutex)]


def _is_locked(mutex: Any) -> bool:
    return type(mutex) in _SEMAPHORES or bool(mutex.locked() if type(mutex) is _LOCK else mutex._is_owned())


def _blocked_on(mutex: Any, others: list[Taken]) -> set[int]:
    """Return the threads that cannot move until the caller, which has `mutex`, lets it go."""
    now = monotonic()
    threads = {each.thread for each in others if each.mutex is mutex and now < each.deadline} - graph.waits.keys()
    if type(mutex) in _SEMAPHORES and len(threads) > len(mutex._cond._waiters):  # some of them have it too
        return set()
    return threads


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
            self._held = [*(each.mutex for each in _own(self.taken)), *_held_by_callers()]
        if not self._held:
            super().sleep(seconds)
            return
        others = [each for holder in list(self.claim.lock.holders) for each in list(getattr(holder, "mutexes", ()))]
        joins = []
        try:
            with graph:
                for thread in {thread for mutex in self._held for thread in _blocked_on(mutex, others)}:
                    joins.append(join := Wait(None, None, [Work(self.thread)]))
                    join.thread = thread
                    graph.add(join)
            super().sleep(min(seconds, _SECONDS_BETWEEN_LOOKS))
        finally:
            with graph:
                for join in joins:
                    graph.remove(join)
