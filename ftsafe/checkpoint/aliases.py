"""Which memory a tensor stands for."""

import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ftsafe._torch import names


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, without an import: a class that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_distributed(tensor: Any) -> bool:
    return is_a(tensor, "torch.distributed.tensor", "DTensor")


def local_part(tensor: Any) -> Any:
    return getattr(tensor, names.LOCAL_SHARD) if is_distributed(tensor) else tensor


def identity_of(tensor: Any) -> Hashable:
    """Return what the same views of the same memory share, or None where there is no memory to tell by."""
    local = local_part(tensor)
    if not isinstance(local, torch.Tensor) or torch.nn.parameter.is_lazy(local):
        return None
    if local.layout != torch.strided or local.is_nested or not local.numel():
        return None
    # Not the address: a stream's tensors are freed as it goes, and a later one may get the same address.
    storage = StorageWeakRef(local.untyped_storage())
    return storage, local.storage_offset(), local.shape, local.stride(), local.dtype, local.is_conj(), local.is_neg()
