"""A kernel around every copy to, from or on a type of device.

Every route to a copy ends in `aten::copy_`, no-op calls never do, and `Tensor.to` stays the object that subclasses and
dynamo expect. The kernel is never removed, since torch cannot unregister while other threads dispatch.
"""

import sys
from collections.abc import Callable
from functools import cache
from threading import local
from typing import Any

import torch

from ftsafe._process.fork import patching
from ftsafe._torch.eager import never_compiled

Around = Callable[[Any, Any, Callable[[], Any]], Any]
"""Takes the target's device, the source's, and the function that makes the copy."""

_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_COPY = "aten::copy_"
_libraries: dict[str, Any] = {}


class _Thread(local):
    is_backends = False
    """Whether C++ started this thread for a collective, as gloo does. A lock's owner may be waiting for it."""


_thread = _Thread()


def intercept_copies(device_type: str, around: Around) -> None:
    """Callers take turns. `around` may also be given copies that do not involve this type."""
    key = torch._C._dispatch_key_for_device(device_type)
    # The real copy must be reached through the dispatcher, which lets go of the interpreter. Calling the saved kernel
    # would keep the GIL, or stall the collector, for as long as the copy waits for the device. Most backends use the
    # kernel that all share, which an unused backend's key leads to as well. Others are intercepted one key earlier.
    unused = torch.DispatchKeySet(torch.DispatchKey.IPU)
    if torch._C._dispatch_has_kernel_for_dispatch_key(_COPY, key):
        key, unused = "BackendSelect", None
    if key not in _libraries:
        _protect_subclass_constructors()
        _libraries[key] = library = torch.library.Library("aten", "IMPL")
        library.m.impl("copy_", key, _kernel(around, unused), True)  # library.impl would bar a backend's own kernel


def _kernel(around: Around, onward: Any) -> Callable[..., Any]:
    redispatch, has_overrides = (
        torch.ops.aten.copy_.default._handle.redispatch_boxed,
        torch.overrides.has_torch_function,
    )

    @never_compiled
    def copy(keyset: Any, target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if type(source) in _SCALAR_DTYPES:
            source = _wrapped(source)
        keys = keyset.remove(torch.DispatchKey.BackendSelect) if onward is None else onward
        if sys._getframe().f_back is None and torch._C._current_graph_task_id() == -1:
            _thread.is_backends = True
        if _thread.is_backends:
            return redispatch(keys, target, source, *args, **kwargs)
        if has_overrides((target, source)):
            with torch._C.DisableTorchFunction():  # modes and subclasses must not see us look
                to, origin = target.device, source.device
        else:
            to, origin = target.device, source.device
        return around(to, origin, lambda: redispatch(keys, target, source, *args, **kwargs))

    return copy


def _wrapped(scalar: Any) -> Any:
    """A number that `copy_` was given reaches a Python kernel as a number, but the stock kernel needs a tensor."""
    is_unsigned = type(scalar) is int and scalar >= 2**63
    with torch._C.DisableTorchFunction():
        return torch.tensor(scalar, dtype=torch.uint64 if is_unsigned else _SCALAR_DTYPES[type(scalar)], device="cpu")


@cache
def _protect_subclass_constructors() -> None:
    """A Python kernel makes its target a plain Tensor, which `Subclass(data)` could then not give its own class."""
    below = vars(torch.Tensor).get("__new__", staticmethod(torch._C.TensorBase.__new__))

    def __new__(*arguments: Any, **kwargs: Any) -> Any:  # dynamo's import insists on this signature
        (kind, *args), new = arguments, below.__get__(None, torch.Tensor)
        if kind is torch.Tensor or not args or isinstance(args[0], torch.Tensor | int):
            return new(kind, *args, **kwargs)
        return torch.Tensor._make_subclass(kind, new(torch.Tensor, *args, **kwargs))

    with patching:
        torch.Tensor.__new__ = staticmethod(__new__)


def built_accelerators() -> list[str]:
    """Return the types that this torch was built for, without asking a driver."""
    built = {
        "cuda": torch.backends.cuda.is_built(),
        "xpu": torch.xpu._is_compiled(),
        "mps": torch.backends.mps.is_built(),
    }
    return [device_type for device_type, is_built in built.items() if is_built]


def indices_in_use(device_type: str) -> list[int]:
    """Return the devices on which this process has memory, without creating a context on any."""
    backend: Any = getattr(torch, device_type, None)
    if not hasattr(backend, "device_count") or not getattr(backend, "is_initialized", lambda: True)():
        return []
    indices = list(range(backend.device_count()))
    if device_type == "cuda":
        indices = list(filter(torch._C._cuda_hasPrimaryContext, indices))
    if len(indices) > 1 and hasattr(backend, "memory_reserved"):  # a rank often has an empty context on device 0
        indices = [index for index in indices if backend.memory_reserved(index)]
    return indices
