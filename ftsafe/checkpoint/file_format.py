"""One safetensors file, written straight from the tensors' memory.

The safetensors package is not used for this. Depending on its version it copies the whole shard first, holds the
GIL while it writes or makes the file private to its owner, and it reports a full disk without an errno.
"""

import ctypes
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ftsafe.checkpoint import disk

_CODES_BY_NAME = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float4_e2m1fn_x2": "F4",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
DTYPE_CODES = {getattr(torch, name): code for name, code in _CODES_BY_NAME.items() if hasattr(torch, name)}
RESERVED_NAME = "__metadata__"
_LARGEST_HEADER = 100_000_000  # that safetensors will read
_CHUNK = 1 << 20
_FLUSH_EVERY = 2 << 20


def write_file(path: Path, tensors: dict[str, Any], fsync: bool) -> None:
    """Write host tensors to a new file, taking each out of `tensors` so that it can be freed."""
    if sys.byteorder != "little":
        raise NotImplementedError("save_sharded needs a little-endian machine")
    # Widest elements first, which aligns every tensor without padding.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header = _header(tensors, names)
    try:
        with open(path, "xb") as file:
            disk.reserve(file.fileno(), len(header) + sum(tensor.nbytes for tensor in tensors.values()))
            unflushed = file.write(header)
            for name in names:
                tensor = laid_out(tensors.pop(name))
                memory = memory_of(tensor)
                for start in range(0, len(memory), _FLUSH_EVERY):
                    unflushed += file.write(memory[start : start + _FLUSH_EVERY])
                    if fsync and unflushed >= _FLUSH_EVERY:
                        disk.start_flushing(file.fileno())
                        unflushed = 0
            if fsync:
                file.flush()
                disk.flush(file.fileno())
    except OSError as error:
        error.filename = str(path)
        raise


def chunks_of(tensor: Any) -> Iterator[bytes]:
    """Yield the bytes that a host tensor would have in a file."""
    tensor = laid_out(tensor)
    memory = memory_of(tensor)
    for start in range(0, len(memory), _CHUNK):
        yield memory[start : start + _CHUNK].tobytes()


def chunks_in_file(path: Path, name: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        begin, end = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]["data_offsets"]
        file.seek(begin, os.SEEK_CUR)
        for start in range(begin, end, _CHUNK):
            yield file.read(min(_CHUNK, end - start))


def laid_out(tensor: Any) -> Any:
    return tensor.resolve_conj().resolve_neg().contiguous()


def memory_of(tensor: Any) -> memoryview:
    """Return the bytes of a contiguous host tensor, without a copy. They are valid only while it lives."""
    if not tensor.nbytes:
        return memoryview(b"")
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _header(tensors: dict[str, Any], names: list[str]) -> bytes:
    entries: dict[str, object] = {RESERVED_NAME: {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        code, shape = DTYPE_CODES[tensor.dtype], list(tensor.shape)
        if code == "F4":  # torch counts pairs, the format single values
            shape[-1] *= 2
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise ValueError(f"safetensors cannot read a shard that lists {len(names)} such names: lower max_shard_size")
    return len(text).to_bytes(8, "little") + text
