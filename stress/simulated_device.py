"""A real non-CPU torch device, "sim", whose memory is on the host.

Tensors move to it through torch's own dispatcher, so the device gate sees what it would see on a GPU. It models
one thing: emptying the cache while a copy is in flight corrupts that copy. It has no streams and one index,
and a process that has set it up cannot get rid of it.
"""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

NAME = "sim"
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold")


class Backend:
    """`torch.sim`."""

    def __init__(self) -> None:
        self.collisions = 0
        """How many copies `empty_cache` has met in flight."""
        self.during_copy: Callable[[], object] = lambda: None
        """Called in the middle of each copy, to force a meeting."""
        self.most_copies_at_once = 0
        self.cache_passes = 0
        self.synchronizations = 0
        self._lock = threading.Lock()
        self._is_spoiled_by_copy: dict[object, bool] = {}

    def empty_cache(self) -> None:
        with self._lock:
            self.cache_passes += 1
            self.collisions += len(self._is_spoiled_by_copy)
            self._is_spoiled_by_copy = dict.fromkeys(self._is_spoiled_by_copy, True)

    def synchronize(self, device: object = None) -> None:
        with self._lock:
            self.synchronizations += 1

    def copy(self, source: Any, target: Any, non_blocking: bool = False) -> Any:
        ticket = object()
        with self._lock:
            self._is_spoiled_by_copy[ticket] = False
            self.most_copies_at_once = max(self.most_copies_at_once, len(self._is_spoiled_by_copy))
        try:
            self.during_copy()
            _on_host(target).copy_(_on_host(source))
        finally:
            with self._lock:
                is_spoiled = self._is_spoiled_by_copy.pop(ticket)
        if is_spoiled:
            _on_host(target).zero_()
        return target

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def _is_in_bad_fork(self) -> bool:
        return False

    def manual_seed_all(self, seed: int) -> None:
        """Random ops run on the host and draw from its generator."""


def is_supported() -> bool:
    return hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


@cache
def set_up() -> str:
    """Register the device, before the process's first `backward()`, and return its name."""
    backend = Backend()
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend)
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([aten, everything])
    aten.impl("empty.memory_format", partial(_allocate, torch.empty), "PrivateUse1")
    aten.impl("empty_strided", partial(_allocate, torch.empty_strided), "PrivateUse1")
    aten.impl("_copy_from", backend.copy, "PrivateUse1")
    for name in _VIEWS:  # these touch no data, so the CPU's kernels serve
        aten.impl(name, torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed, "PrivateUse1", with_keyset=True)
    everything.fallback(_run_on_host, "PrivateUse1")
    return f"{NAME}:0"


_libraries: list[Any] = []


def _allocate(factory: Any, *shape: Any, dtype: Any = None, memory_format: Any = None, **_: Any) -> Any:
    return _on_device(factory(*shape, dtype=dtype, **({"memory_format": memory_format} if memory_format else {})))


def _alias(tensor: Any, blank: Any) -> Any:
    """Point `blank` at the memory of `tensor`, whichever device each is on."""
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), blank.device, memory.nbytes())
    storage.owner = memory
    _set_storage()(
        torch.DispatchKeySet(torch.DispatchKey.CPU),
        blank,
        storage,
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
    )
    return blank


@cache
def _set_storage() -> Any:
    return torch.library.get_kernel("aten::set_.source_Storage_storage_offset", "CPU").call_boxed


def _on_device(tensor: Any) -> Any:
    return _alias(tensor, torch._C._acc.create_empty_tensor((0,), tensor.dtype))


def _on_host(tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor) or tensor.device.type != NAME:
        return tensor
    return _alias(tensor, torch.empty(0, dtype=tensor.dtype, device="cpu"))


def _run_on_host(operator: Any, *args: Any, **kwargs: Any) -> Any:
    originals = {}

    def to_host(tensor: Any) -> Any:
        twin = _on_host(tensor)
        if not twin.numel():  # an `out=` that the op will resize
            twin = torch.empty(twin.shape, dtype=twin.dtype, device="cpu")
        originals[id(twin)] = tensor
        return twin

    def to_device(twin: Any) -> Any:
        original = originals.get(id(twin))
        if original is None:
            return _on_device(twin)
        return original if original.shape == twin.shape else _alias(twin, original)

    # A number given for a tensor arrives as a number, and only some ops take it back as one.
    args = tuple(
        torch.tensor(value) if str(parameter.type) == "Tensor" and not torch.is_tensor(value) else value
        for value, parameter in zip(args, operator._schema.arguments, strict=False)
    )
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    host_args, host_kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
    return tree_map_only(torch.Tensor, to_device, operator(*host_args, **host_kwargs))
