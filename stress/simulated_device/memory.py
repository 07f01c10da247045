"""Device memory: host memory under a tensor that says "sim".

CUDA's allocator hands a freed block straight back to the stream that allocated it, even if another stream has yet
to read it. Here such a block is wiped when it is freed, unless `record_stream` has named the other stream.
"""

import ctypes
from functools import cache
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from ftsafe.stress.simulated_device import NAME
from ftsafe.stress.simulated_device.queues import Queue, check_unsafe_call, this_thread

_LARGE = 1 << 20
"""An allocation of this many bytes is taken to miss the cache, and to call cudaMalloc."""
_DLPACK_EXTENSION_DEVICE = 12


class Block:
    """Lives as long as the device storage does. Queued work holds only the host memory."""

    def __init__(self, memory: Any, queue: Queue) -> None:
        self.memory = memory
        self.queue = queue
        self.used_on: set[Queue] = set()
        self.recorded_on: set[Queue] = set()

    def __del__(self) -> None:
        strangers = self.used_on - self.recorded_on - {self.queue}
        is_own = not hasattr(self.memory, "owner")
        if strangers and is_own and not self.queue.is_busy and any(queue.is_busy for queue in strangers):
            ctypes.memset(self.memory.data_ptr(), 0, self.memory.nbytes())


def is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def block_of(tensor: Any) -> Block | None:
    return getattr(tensor.untyped_storage(), "block", None)


def on_device(tensor: Any, index: int, into: Any = None) -> Any:
    """Make the memory of a host tensor the device's, under a new tensor or under `into`."""
    memory, queue = tensor.untyped_storage(), this_thread.queues[index]
    if memory.nbytes() >= _LARGE and queue.capture is None:
        check_unsafe_call()
    return _alias(tensor, _blank(tensor.dtype, index) if into is None else into, block=Block(memory, queue))


def on_host(tensor: Any) -> Any:
    if not is_on_device(tensor):
        return tensor
    block = block_of(tensor)
    owner = tensor.untyped_storage() if block is None else block.memory
    return _alias(tensor, torch.empty(0, dtype=tensor.dtype, device="cpu"), owner=owner)


def _alias(tensor: Any, blank: Any, **keep_alive: Any) -> Any:
    """Point `blank` at the memory of `tensor`, whichever device each is on."""
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), blank.device, memory.nbytes())
    vars(storage).update(keep_alive)
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
    _set_storage()(keys, blank, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return blank


@cache
def _set_storage() -> Any:
    return torch.library.get_kernel("aten::set_.source_Storage_storage_offset", "CPU").call_boxed


def _blank(dtype: Any, index: int) -> Any:
    if not index:
        return torch._C._acc.create_empty_tensor((0,), dtype)
    # That call knows only index 0. A DLPack capsule names its device in the two ints after its data pointer.
    capsule = to_dlpack(torch.empty(1, dtype=dtype, device="cpu"))
    contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = contents(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + ctypes.sizeof(ctypes.c_void_p))[:] = [_DLPACK_EXTENSION_DEVICE, index]
    return torch.from_dlpack(capsule)
