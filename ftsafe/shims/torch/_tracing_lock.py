"""The one turn that every tracer, exporter and graph deserialiser takes.

It is dynamo's own `compile_lock`. Export calls dynamo and dynamo calls `make_fx`, so two locks would be taken in
both orders; and each compile briefly reverts the running fx trace's patches, whichever thread that trace is on.
"""

import sys
import warnings
from _thread import RLock
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ftsafe._errors import FtsafeWarning
from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Function
from ftsafe._process.fork import ForkAware, renewed
from ftsafe._sync.request import lookup

DYNAMO = "torch._dynamo.convert_frame"
PATIENCE = 600.0


class _Turn(ForkAware):
    def __init__(self) -> None:
        super().__init__()
        self._lock: RLock = getattr(sys.modules.get(DYNAMO), "compile_lock", None) or RLock()
        self._epoch = 0  # odd while the turn is taken

    def share_with(self, dynamo: ModuleType) -> None:
        """Never undone: to dynamo it is just a re-entrant lock."""
        if dynamo.compile_lock is not self._lock:
            with dynamo.compile_lock:
                vars(dynamo)["compile_lock"] = self._lock

    @contextmanager
    def taken(self) -> Iterator[None]:
        if lookup(self):  # nested, or handed off by the thread that has the turn
            yield
            return
        lock = self._lock
        if not lock.acquire(timeout=PATIENCE):
            message = f"another thread has been tracing or compiling for {PATIENCE:g} s; tracing beside it"
            warnings.warn(message, FtsafeWarning, stacklevel=4)
            with Overrides({self: True}):
                yield
            return
        try:
            self._epoch += 1
            with Overrides({self: True}):
                yield
        finally:
            self._epoch += 1
            lock.release()

    def taking(self, stock: Function) -> Function:
        """Decorate an entry point."""

        def trace(*args: Any, **kwargs: Any) -> Any:
            with self.taken():
                return stock(*args, **kwargs)

        return trace

    def hiding(self, stock: Function) -> Function:
        """Decorate a question like `is_exporting()`, so that another thread's trace does not make it true."""

        def ask() -> bool:
            epoch = self._epoch
            return bool(stock() and (lookup(self) or (epoch == self._epoch and epoch % 2 == 0)))

        return ask

    def after_fork(self) -> None:
        old, self._lock = self._lock, renewed(self._lock)
        if self._lock is not old:
            self._epoch = 0
            if getattr(dynamo := sys.modules.get(DYNAMO), "compile_lock", None) is old:
                vars(dynamo)["compile_lock"] = self._lock


turn = _Turn()
