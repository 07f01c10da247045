"""Whether `Module.to` and its kin would leave every tensor as it is."""

from collections.abc import Iterator
from typing import Any

import torch

from ftsafe._torch import names


def tensors_of(modules: list[Any], *tables: str) -> Iterator[Any]:
    for module in modules:
        for table in tables:
            yield from (tensor for _, tensor in list(vars(module)[table].items()) if tensor is not None)


def is_converted(modules: list[Any], *args: Any, **kwargs: Any) -> bool:
    """The other arguments are those of `Module.to`."""
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    with torch._C.DisableTorchFunction():
        for tensor in tensors_of(modules, names.PARAMETERS, names.BUFFERS):
            if device is not None and tensor.device != (device := _with_index(device, tensor.device)):
                return False
            if dtype not in (None, tensor.dtype) and (tensor.is_floating_point() or tensor.is_complex()):
                return False
            if memory_format and tensor.dim() in (4, 5) and not tensor.is_contiguous(memory_format=memory_format):
                return False
    return True


def _with_index(wanted: torch.device, found: torch.device) -> torch.device:
    """A device's runtime is asked only if a tensor is on it already."""
    if wanted.type != found.type or wanted.index is not None or found.index is None:
        return wanted
    return torch.device(wanted.type, torch.get_device_module(wanted.type).current_device())
