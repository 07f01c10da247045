"""What a forked child does about state that other threads held.

Only the forking thread lives on in the child, under the same thread id. A lock that another thread held
would stay locked for ever, so everything that owns a lock renews it here.

Free-threaded CPython has a lock in each dict and list, and one that threads were contending for can stay locked in
the child too. So a table that threads change without a lock of ours is read there with `held_by`, and replaced.
"""

from __future__ import annotations

import gc
import os
from _thread import RLock
from _weakref import ref

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_callbacks: list[Callable[[], None]] = []
is_child = False


class ForkAware:
    """Base for objects that own locks: `after_fork` runs in each forked child.

    Call this constructor last, since another thread may fork at any moment after it.
    """

    living: dict[int, ref[ForkAware]] = {}  # noqa: RUF012

    def __init__(self) -> None:
        key, base = id(self), ForkAware  # the callback may outlive this module's globals
        base.living[key] = ref(self, lambda _: base.living.pop(key, None))

    def after_fork(self) -> None:
        raise NotImplementedError


class LeafLock(ForkAware):
    """A re-entrant lock that is free again in a forked child, unless the forking thread holds it.

    Re-entrant because finalizers and signal handlers run anywhere. Under it, never import, log, or
    call anything that may wait.
    """

    def __init__(self) -> None:
        self._lock = RLock()
        super().__init__()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()

    def after_fork(self) -> None:
        self._lock = renewed(self._lock)

    @staticmethod
    def release_all() -> None:
        """Release those that this thread holds: an interruption can come between a lock and its `with` block."""
        for reference in ForkAware.living.copy().values():
            if isinstance(owner := reference(), LeafLock):
                while owner._lock._is_owned():  # type: ignore[attr-defined]
                    owner._lock.release()


patching = LeafLock()
"""Held around each store to a library's class, and across `fork`. Such a store keeps the class's dict locked while it
waits for the interpreter's type lock, so a child forked meanwhile could never store to that class again."""


def renewed(lock: RLock) -> RLock:
    """In a forked child: `lock` if this thread holds it or could take it, else a fresh one."""
    if lock.acquire(blocking=False):
        lock.release()
        return lock
    return RLock()


def held_by(table: object, kind: type) -> list[Any]:
    """Return the keys and values of one class. A plain loop may take the table's lock, and this does not."""
    return [each for each in gc.get_referents(table) if isinstance(each, kind)]


def after_fork(callback: Callable[[], None]) -> Callable[[], None]:
    """Run `callback` in each forked child, once every lock has been renewed."""
    _callbacks.append(callback)
    return callback


def _in_child() -> None:
    global is_child
    is_child = True
    owners = [(owner, each) for each in held_by(ForkAware.living, ref) if (owner := each()) is not None]
    ForkAware.living = {id(owner): reference for owner, reference in owners}
    for owner, _ in owners:
        owner.after_fork()
    for callback in _callbacks:
        callback()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=patching.__enter__, after_in_parent=patching.__exit__, after_in_child=patching.__exit__)
    os.register_at_fork(after_in_child=_in_child)
