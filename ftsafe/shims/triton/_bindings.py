"""libtriton keeps its objects and its caches in tables that only the GIL guards, so its users take turns."""

import sys
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._process.fork import LeafLock
from ftsafe._process.garbage import gc_paused
from ftsafe._sync.lock import EXCLUSIVE, Lock

compiler = Lock("triton's compiler")
_caches = LeafLock()
"""For the functions that a launch calls for each argument. They make none of the compiler's objects."""


def use_in_turns(module: ModuleType, patch: Patch) -> None:
    if module.__name__ == "triton":
        expect(module, "compile", "ir", "context")
        patch.redirect(module, "compile", _alone)
        for holder in map(sys.modules.get, ("triton._C.libtriton", "triton.runtime.jit", "triton.backends.driver")):
            for name in ("native_specialize_impl", "make_tensordesc_args"):
                if hasattr(holder, name):
                    patch.wrap_as_it_is(holder, name, _one_call_at_a_time)
    elif module.__name__ == "triton.runtime.interpreter":
        patch.redirect(module.GridExecutor, "__call__", _alone)
    else:  # torch.compile builds a kernel's IR to see what it writes
        is_renamed = hasattr(module, "identify_accessed_tensors")
        patch.redirect(module, "identify_accessed_tensors" if is_renamed else "identify_mutated_tensors", _alone)


def _alone(stock: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        # The collector would free an earlier call's objects, on whichever thread it ran.
        with compiler.hold(EXCLUSIVE, f"{stock.__qualname__}()") as claim, gc_paused():
            claim.never_stalls = True  # it waits for ptxas
            return stock(*args, **kwargs)

    return call


def _one_call_at_a_time(stock: Function) -> Function:
    def call(*args: Any) -> Any:
        with _caches:
            return stock(*args)

    return call
