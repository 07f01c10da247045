"""The caller's tensors, one at a time: checked, safe to keep until they are written, and with aliases marked.

An alias is only a hint of a tie, since memory can change without torch seeing it. The writer compares the bytes.
In a stream, tensors made under `inference_mode` are never taken for ties.
"""

import sys
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ftsafe._torch import names
from ftsafe.checkpoint.file_format import DTYPE_CODES, RESERVED_NAME

_AT_REST: tuple[type, ...] = (dict, OrderedDict, list, tuple, type({}.items()), type(OrderedDict().items()))
"""Reading these runs none of the caller's code. Any other mapping or collection may make its tensors on demand."""


class Entry(NamedTuple):
    name: str
    tensor: Any
    alias_of: str | None
    """An earlier name for the same view of the same memory, if there is one."""


def entries_of(tensors: Any, *, on_ranks: bool) -> Iterator[Entry]:
    if not isinstance(tensors, Iterable) or isinstance(tensors, str | torch.Tensor | torch.nn.Module):
        raise TypeError(
            f"tensors must be a state dict or an iterable of (name, tensor) pairs, not {type(tensors).__name__}"
        )
    is_stream = type(tensors) not in _AT_REST
    names: set[str] = set()
    first_names: dict[Hashable, str] = {}
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"tensors must yield (name, tensor) pairs, not {type(pair).__name__}")
        name, tensor = pair
        _check_name(name, names)
        _check_tensor(name, tensor, on_ranks)
        names.add(name)
        identity = _identity(tensor, is_stream)
        tensor = tensor.detach()
        if is_stream and is_distributed(tensor):
            tensor = tensor.clone()
        elif is_stream:
            # The stream runs on before this tensor is written, and may fill the same buffer again.
            tensor = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        first_name = first_names.setdefault(identity, name) if identity else name
        del pair
        yield Entry(name, tensor, None if first_name == name else first_name)
        del tensor


def is_distributed(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def _check_name(name: object, earlier: set[str]) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a string, not {name!r}")
    if name in earlier:
        raise ValueError(f"duplicate tensor name {name!r}")
    if name == RESERVED_NAME:
        raise ValueError(f"safetensors reserves the name {name!r}")


def _check_tensor(name: str, tensor: Any, on_ranks: bool) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name!r} has type {type(tensor).__name__}, and safetensors holds only tensors")
    if tensor.is_meta:
        raise ValueError(f"{name!r} is on the meta device and has no values; stream offloaded weights from their files")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"{name!r} is sparse or nested, and safetensors holds only dense tensors")
    if tensor.dtype not in DTYPE_CODES:
        raise ValueError(f"{name!r} has dtype {tensor.dtype}, which safetensors cannot hold")
    if DTYPE_CODES[tensor.dtype] == "F4" and not tensor.dim():
        raise ValueError(f"{name!r} is a pair of 4-bit floats with no dimension, which safetensors cannot describe")
    if is_distributed(tensor):
        if not on_ranks:
            raise ValueError(f"{name!r} is a DTensor: call save_sharded on every rank, with group=")
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{name!r} has type {type(tensor).__name__}: save the plain tensors that it wraps")
    elif tensor.numel() and not _has_its_memory(tensor):
        raise ValueError(f"the memory of {name!r} has been freed, as FSDP does between calls, so it has no values")


def _has_its_memory(tensor: Any) -> bool:
    last = tensor.storage_offset() + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(tensor.data_ptr() and (last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes())


def _identity(tensor: Any, is_stream: bool) -> Hashable:
    """Return what two names share if they are tied, or None where that cannot be told. Storing both loses nothing."""
    local = getattr(tensor, names.LOCAL_SHARD) if is_distributed(tensor) else tensor
    if not local.numel() or (is_stream and tensor.is_inference()):
        return None
    # Not the address: a stream's tensors are freed as it goes, and a later one may get the same address.
    storage = StorageWeakRef(local.untyped_storage())
    view = (local.storage_offset(), local.shape, local.stride(), local.dtype, local.is_conj(), local.is_neg())
    return storage, view, getattr(tensor, names.VERSION) if is_stream else None
