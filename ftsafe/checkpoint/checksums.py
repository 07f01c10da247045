"""Short stand-ins for a tensor's values: all of them, to compare ranks, or a sample, to notice a change."""

import hashlib
import math
import zlib
from typing import Any

import torch

from ftsafe.checkpoint.file_format import laid_out, memory_of

_SAMPLES = 1024
_CHEAPER_THAN_SAMPLING = 32 << 10
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_ROW_WORDS = 1024
_ROW_BYTES = 8 * _ROW_WORDS
_ROWS_IN_CACHE = 32
_KEYS = hashlib.shake_128(b"ftsafe").digest(_ROW_BYTES)


def checksum_of(tensor: Any) -> bytes:
    """Digest every byte, at several times the speed of anything in hashlib or zlib.

    Each row of 64-bit words is first reduced to its product with random keys, modulo 2**64. That product misses a
    change in the low half of a word with a chance of at most 2**-33, but two flipped top bits would cancel. So there
    is a second one, four bytes further on, in which the high halves are the low ones.
    """
    if not _is_plain_on_host(tensor):
        tensor = _plain_host_copy(tensor)
    tensor = laid_out(tensor)
    memory, digest = memory_of(tensor), hashlib.blake2b(digest_size=16)
    if rows := max(len(memory) - 4, 0) // _ROW_BYTES:
        keys = torch.frombuffer(bytearray(_KEYS), dtype=torch.int64)
        words = [torch.frombuffer(memory, dtype=torch.int64, count=rows * _ROW_WORDS, offset=at) for at in (0, 4)]
        blocks = zip(*(each.view(rows, _ROW_WORDS).split(_ROWS_IN_CACHE) for each in words), strict=True)
        products = torch.cat([torch.mv(block, keys) for pair in blocks for block in pair])
        digest.update(memory_of(products))
    digest.update(memory[rows * _ROW_BYTES :])
    return digest.digest()


def sample_of(tensor: Any) -> int:
    """Digest about a thousand values from all over a tensor, or all of a small one's."""
    if _is_plain_on_host(tensor) and tensor.nbytes <= _CHEAPER_THAN_SAMPLING:
        tensor = laid_out(tensor)
        return zlib.crc32(memory_of(tensor))
    tensor = tensor.resolve_conj().resolve_neg().view(_INTEGERS[tensor.element_size()])
    if not tensor.is_contiguous():  # in the order of its memory, so that a transposed one needs no copy
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    step = max(tensor.numel() // _SAMPLES, 1)
    while step > 1 and math.gcd(step, tensor.numel()) > 1:  # or the samples would keep to a few columns
        step += 1
    sample = _plain_host_copy(tensor.reshape(-1)[::step])
    return zlib.crc32(memory_of(sample))


def _is_plain_on_host(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cpu


def _plain_host_copy(tensor: Any) -> Any:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
