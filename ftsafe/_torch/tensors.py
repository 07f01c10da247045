"""Look at a tensor without the program noticing: no mode sees it, no trace records it, and no capture is broken."""

from typing import Any

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_ELEMENTS = 1024


def memory_of(tensor: Any) -> int:
    """Return a number that a tensor has in common with its views, and with no other living object."""
    try:
        address: int = torch._C._storage_address(tensor)
    except (RuntimeError, NotImplementedError):  # sparse tensors and functorch's wrappers have no storage
        return id(tensor)
    return address


def are_equal(first: Any, second: Any) -> bool:
    """Say whether two small tensors are sure to hold the same values."""
    with torch._C.DisableTorchFunction():
        return (
            _can_be_read(first)
            and _can_be_read(second)
            and (first.dtype, first.device) == (second.dtype, second.device)
            and torch.equal(first, second)
        )


def fingerprint(tensor: Any) -> object:
    """Return what a write in place changes. Some kernels leave the version alone, so small buffers are read too."""
    with torch._C.DisableTorchFunction():
        is_read = type(tensor) is torch.Tensor and tensor.is_cpu and _can_be_read(tensor)
        return tensor.is_inference() or tensor._version, is_read and hash(repr(tensor.tolist()))


def _can_be_read(tensor: Any) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and tensor.numel() <= _MOST_ELEMENTS
        and memory_of(tensor) != id(tensor)
        and not (torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())
        and (tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing()))
    )
