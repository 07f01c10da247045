"""The lock of the two hook shims. What runs under it only reads and writes dicts."""

from typing import Any

from ftsafe._patching.patch import Function
from ftsafe._process.fork import LeafLock
from ftsafe._torch.eager import unless_compiling

hook_lock = LeafLock()


@unless_compiling
def with_hook_lock(stock: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with hook_lock:
            return stock(*args, **kwargs)

    return call
