"""The caller's tensors, one at a time: checked, safe to keep until they are written, and with aliases marked.

A stream's tensors are copied as they come. Those of a state dict or a model are written from where they lie, so each
is looked at before the first is read and again after the last: if none has changed, they are of one moment.

An alias is only a hint of a tie, since memory can change without torch seeing it. The writer compares the bytes.
In a stream, tensors made under `inference_mode` are never taken for ties.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ftsafe._torch import names
from ftsafe.checkpoint.aliases import identity_of, is_distributed, local_part
from ftsafe.checkpoint.checksums import sample_of
from ftsafe.checkpoint.file_format import DTYPE_CODES, RESERVED_NAME
from ftsafe.checkpoint.models import Model
from ftsafe.checkpoint.staging import STEM

_BATCH_NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Entry(NamedTuple):
    name: str
    tensor: Any
    alias_of: str | None
    """An earlier name for the same view of the same memory, if there is one."""


class Source:
    def __init__(self, tensors: Any, *, on_ranks: bool) -> None:
        self.model = Model(tensors) if isinstance(tensors, torch.nn.Module) else None
        self.stem = self.model.stem if self.model else STEM
        self.restored = self.model.restored if self.model else frozenset()
        if self.model:
            tensors = self.model.state
        elif not isinstance(tensors, Iterable) or isinstance(tensors, str | torch.Tensor):
            raise TypeError(
                "tensors must be a model, a state dict or an iterable of (name, tensor) pairs, "
                f"not {type(tensors).__name__}"
            )
        is_stream = not _is_at_rest(tensors)
        entries = _entries_of(tensors, is_stream, on_ranks)
        self._watched = [] if is_stream else [(entry, _state_of(entry.tensor)) for entry in list(entries)]
        self.entries = entries if is_stream else (entry for entry, _ in self._watched)

    def may_differ(self, name: str) -> bool:
        """Say whether DDP lets this tensor differ between ranks."""
        return name in self.model.buffers if self.model else name.rpartition(".")[2] in _BATCH_NORM_STATISTICS

    def check_unchanged(self) -> None:
        for entry, state in self._watched:
            if _state_of(entry.tensor) != state:
                raise RuntimeError(
                    f"{entry.name!r} changed during the save, which was dropped because it could mix two steps. "
                    "Let the save end before the next step, or pass it clones"
                )


def _is_at_rest(tensors: Any) -> bool:
    """Say whether reading it runs none of the caller's code. Anything else may make its tensors on demand."""
    kind = type(tensors)
    if isinstance(tensors, dict):
        readers = ("items", "__iter__", "__getitem__")
        return all(getattr(kind, name) in (getattr(dict, name), getattr(OrderedDict, name)) for name in readers)
    return kind in (list, tuple, type({}.items()), type(OrderedDict().items()))


def _entries_of(tensors: Any, is_stream: bool, on_ranks: bool) -> Iterator[Entry]:
    names: set[str] = set()
    first_names: dict[Hashable, str] = {}
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"tensors must yield (name, tensor) pairs, not {type(pair).__name__}")
        name, tensor = pair
        _check_name(name, names)
        _check_tensor(name, tensor, on_ranks)
        names.add(name)
        identity = _identity_in_a_stream(tensor) if is_stream else identity_of(tensor)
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


def _identity_in_a_stream(tensor: Any) -> Hashable:
    identity = None if tensor.is_inference() else identity_of(tensor)
    return identity and (identity, getattr(tensor, names.VERSION))


def _state_of(tensor: Any) -> Hashable:
    """Fused optimizers, `.data` and numpy write without moving the version, and inference tensors have none."""
    version, local = None if tensor.is_inference() else getattr(tensor, names.VERSION), local_part(tensor)
    is_readable = type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or _has_its_memory(local)
    return version, sample_of(local) if is_readable else None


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
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name!r} belongs to a lazy module that has not run yet, so it has no values")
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
