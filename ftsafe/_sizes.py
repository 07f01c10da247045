"""Sizes and counts as people type them."""

import operator
import re
from decimal import Decimal
from typing import Any

_SIZE = re.compile(r"\s*(\d+(?:_\d+)*\.?\d*|\.\d+)\s*(?:([kmgtpe])(i?)b?|b|bytes?)?\s*", re.IGNORECASE | re.ASCII)
_PREFIXES = "kmgtpe"


def parse_size(value: Any, what: str, *, minimum: int = 1) -> int:
    """Return the bytes in a number, or in text such as `5GB` (powers of 1000) or `5 GiB` (powers of 1024)."""
    advice = f"{what} must be a number of bytes or a size such as '500MB' or '5 GiB', not {value!r}"
    if isinstance(value, str):
        if (match := _SIZE.fullmatch(value)) is None:
            raise ValueError(advice)
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        size = int(Decimal(number) * (1024 if binary else 1000) ** power)
    elif isinstance(value, float):
        if not 0 <= value < float("inf"):
            raise ValueError(advice)
        size = int(value)
    else:
        size = _whole_number(value, advice)
    if size < minimum:
        raise ValueError(f"{what} must be {minimum} or more bytes, not {value!r}")
    return size


def parse_count(value: Any, what: str) -> int:
    """Return `value` if it is a whole number above zero."""
    count = _whole_number(value, f"{what} must be a whole number, not {value!r}")
    if count < 1:
        raise ValueError(f"{what} must be at least 1, not {value!r}")
    return count


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.2f} {_PREFIXES[power - 1].upper()}iB" if power else f"{size} bytes"


def _whole_number(value: Any, advice: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(advice)
    return operator.index(value)
