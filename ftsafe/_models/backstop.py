"""Writes in C that no barrier sees. Most show afterwards, in a tensor's version counter or an array's bytes.

This finds them only once they have happened, so it is no part of the invariant. It looks at the first call of each
signature, and at every call of one that it has caught.
"""

from typing import Any
from zlib import adler32

import torch

from ftsafe._code.resolver import is_array
from ftsafe._models.parts import Parts
from ftsafe._torch.tensors import version_of

_MOST_BYTES = 1 << 20

Versions = dict[tuple[str, int], int]


def versions_in(parts: Parts) -> Versions:
    return {(name, id(value)): _version(value) for name, value in parts.tensors()}


def changed_since(before: Versions, parts: Parts) -> str | None:
    """Return the name of a tensor or array that has changed."""
    now = versions_in(parts)
    return next((key[0] for key in now if now[key] != before.get(key, now[key]) and key[0] not in parts.harmless), None)


def _version(value: Any) -> int:
    if issubclass(type(value), torch.Tensor):
        return version_of(value)
    return adler32(value.tobytes()) if is_array(value) and value.nbytes <= _MOST_BYTES else 0
