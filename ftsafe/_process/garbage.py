"""Pausing and running the cyclic garbage collector when other threads do the same.

`gc.disable()` and `gc.enable()` are one switch for the process, so overlapping sections turn it on too early or
leave it off for good. `gc.collect()` does nothing at all while another collection is under way.
"""

import gc
import sys
import time
import warnings
import weakref
from _thread import get_ident
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from threading import Condition
from types import FrameType
from typing import Literal

from ftsafe._errors import FtsafeWarning
from ftsafe._process.fork import ForkAware, LeafLock

PATIENCE = 5.0
"""Seconds that `collect` waits for a collection whose finalizers may in turn be waiting for the caller."""
_STEP = 0.005


def gc_paused(after: Literal["resume", "collect"] = "resume") -> AbstractContextManager[None]:
    """Keep automatic garbage collection off until the last such block, in any thread, has ended.

    The collector then goes back to how it was. With `after="collect"`, whoever leaves last also collects.
    """
    policy = after.strip().lower() if isinstance(after, str) else after
    if policy not in ("resume", "collect"):
        raise ValueError(f"after must be 'resume' or 'collect', not {after!r}")
    return _pauses.pause(then_collect=policy == "collect")


def collect() -> int:
    """Return after a full collection that began after this call, which `gc.collect()` does not promise.

    Concurrent callers share one, and get its number of unreachable objects. It cannot wait inside a finalizer, and
    warns and returns if another collection's finalizers hold it up for five seconds.
    """
    return _collections.request()


class _Pauses(ForkAware):
    def __init__(self) -> None:
        self._lock = LeafLock()
        self._threads: dict[object, int] = {}  # by block
        self._was_enabled = False
        self._owes_collection = False
        super().__init__()

    @contextmanager
    def pause(self, then_collect: bool) -> Iterator[None]:
        block = object()
        try:
            with self._lock:
                if not self._threads:
                    self._was_enabled = gc.isenabled()
                self._threads[block] = get_ident()
                self._owes_collection |= then_collect
                gc.disable()
            yield
        finally:
            if self._leave(block):
                collect()

    def after_fork(self) -> None:
        self._lock = LeafLock()
        for block, thread in list(self._threads.items()):
            if thread != get_ident():
                self._leave(block)

    def _leave(self, block: object) -> bool:
        """Return True if a collection is now due."""
        with self._lock:
            if self._threads.pop(block, None) is None or self._threads:
                return False
            is_due, self._owes_collection = self._owes_collection, False
            if self._was_enabled:
                gc.enable()
            return is_due


class _Collections(ForkAware):
    """One caller at a time leads a collection. It serves everyone who asked before it began."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._leader: int | None = None
        self._begun = self._finished = self._found = 0
        super().__init__()

    def request(self) -> int:
        me, wanted = get_ident(), self._begun + 1
        if self._leader == me or _inside_finalizer():
            return gc.collect()  # the collection under way may be this thread's own, which cannot be waited for
        # Steps are counted, not seconds: time in which a collection had stopped this thread is no sign of a deadlock.
        for _ in range(round(PATIENCE / _STEP)):
            try:
                with self._changed:
                    if self._finished >= wanted:
                        return self._found
                    if self._leader is not None:
                        self._changed.wait(_STEP)
                        continue
                    self._leader = me
                    self._begun += 1
                if (found := _try_to_collect()) is not None:
                    self._found, self._finished = found, self._begun
                    return found
            finally:
                if self._leader == me:
                    with self._changed:
                        self._leader = None
                        self._changed.notify_all()
            time.sleep(_STEP)
        warnings.warn(
            f"ftsafe.collect() gave up: another collection has been running finalizers for {PATIENCE:g} s",
            FtsafeWarning,
            stacklevel=3,
        )
        return 0

    def after_fork(self) -> None:
        self._changed = Condition()
        self._leader = None


class _Canary:
    def __init__(self) -> None:
        self.cycle = self


def _try_to_collect() -> int | None:
    """Return None if the interpreter skipped the collection, which its result alone does not show."""
    collectors = []
    canary = _Canary()
    watch = weakref.ref(canary, lambda _: collectors.append(get_ident()))
    del canary  # only now, so that no automatic young collection on this thread can take it
    found = gc.collect()
    return found - 1 if watch() is None and collectors == [get_ident()] else None


def _inside_finalizer() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "__del__" or frame.f_code is weakref.finalize.__call__.__code__:
            return True
        frame = frame.f_back
    return False


_pauses = _Pauses()
_collections = _Collections()
