"""What a forked child does about state that other threads held.

Only the forking thread lives on in the child, under the same thread id. A lock that another thread held
would stay locked for ever, so everything that owns a lock renews it here.
"""

import os
from _thread import RLock
from collections.abc import Callable
from weakref import ref

_owners: dict[int, "ref[ForkAware]"] = {}
_callbacks: list[Callable[[], None]] = []


class ForkAware:
    """Base for objects that own locks: `after_fork` runs in each forked child."""

    def __init__(self) -> None:
        key, forget = id(self), _owners.pop
        _owners[key] = ref(self, lambda _: forget(key, None))

    def after_fork(self) -> None:
        raise NotImplementedError


class LeafLock(ForkAware):
    """A re-entrant lock that is free again in a forked child, unless the forking thread holds it.

    Re-entrant because finalizers and signal handlers run anywhere. Under it, never import, log, or
    call anything that may wait.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lock = RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()

    def after_fork(self) -> None:
        self._lock = renewed(self._lock)


def renewed(lock: RLock) -> RLock:
    """In a forked child: `lock` if this thread holds it or could take it, else a fresh one."""
    if lock.acquire(blocking=False):
        lock.release()
        return lock
    return RLock()


def after_fork(callback: Callable[[], None]) -> Callable[[], None]:
    """Run `callback` in each forked child, once every lock has been renewed."""
    _callbacks.append(callback)
    return callback


def _in_child() -> None:
    for reference in list(_owners.values()):
        if (owner := reference()) is not None:
            owner.after_fork()
    for callback in _callbacks:
        callback()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
