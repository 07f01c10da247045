"""The lock of the two hook shims. What runs under it only reads and writes dicts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ftsafe._patching.patch import Function
from ftsafe._process.fork import LeafLock
from ftsafe._torch.eager import unless_compiling


class _HookLock(LeafLock):
    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """For a call that waits for its turn just before it adds a hook: those that it waits for need the lock."""
        lock: Any = self._lock
        held = lock._release_save() if lock._is_owned() else None
        try:
            yield
        finally:
            if held is not None:
                lock._acquire_restore(held)


hook_lock = _HookLock()


@unless_compiling
def with_hook_lock(stock: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with hook_lock:
            return stock(*args, **kwargs)

    return call
