"""The lock of the two hook shims. What runs under it only reads and writes dicts."""

from typing import Any

from ftsafe.core.fork import LeafLock
from ftsafe.core.patch import Function
from ftsafe.scopes.eager import unless_compiling

hook_lock = LeafLock()


@unless_compiling
def with_hook_lock(stock: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with hook_lock:
            return stock(*args, **kwargs)

    return call
