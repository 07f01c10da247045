"""The program's own locks, as far as watched code takes them.

They matter twice. State that is touched only under one needs no turn. And a call that waits for its turn may hold one
that the call in its way is about to take, as in double-checked locking. That wait then goes into the wait-for graph.
"""

from _thread import get_ident
from inspect import CO_GENERATOR
from time import monotonic
from types import CodeType, FunctionType, MethodDescriptorType, MethodType
from typing import Any, NamedTuple

from ftsafe._code.held import held_by_callers, is_exclusive, is_locked
from ftsafe._overrides.propagation import Work
from ftsafe._sync.claims import Wait
from ftsafe._sync.waits import graph

TAKING, LEAVING = ("acquire", "__enter__"), ("release", "__exit__")
_SECONDS_BETWEEN_LOOKS = 0.005
WAITS = {"get", "put", "wait", "wait_for", "join", "result", "recv", "send"}
"""The methods of queues, barriers, futures and pipes that may wait for another thread."""
SURE_WAITS = WAITS - {"get", "join"}
"""Without those that are mostly a dict's and a string's."""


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
    """Return the locks that the calling thread holds."""
    return [each for each in _own(taken) if is_exclusive(each.mutex)]


def _own(taken: list[Taken]) -> list[Taken]:
    thread, now = get_ident(), monotonic()
    return [each for each in taken.copy() if each.thread == thread and now < each.deadline and is_locked(each.mutex)]


def _blocked_on(mutex: Any, others: list[Taken]) -> set[int]:
    """Return the threads that cannot move until the caller, which has `mutex`, lets it go."""
    now = monotonic()
    threads = {each.thread for each in others if each.mutex is mutex and now < each.deadline} - graph.waits.keys()
    if not is_exclusive(mutex) and len(threads) > len(mutex._cond._waiters):  # some of them have it too
        return set()
    return threads


class WaitWithMutexes(Wait):
    """A call's wait for the model lock. It puts those who wait for its thread's mutexes into the graph."""

    taken: list[Taken]
    _held: list[Any] | None = None

    def sleep(self, seconds: float) -> None:
        if self._held is None:
            self._held = [*(each.mutex for each in _own(self.taken)), *held_by_callers()]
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
