"""A schedule as a short string: `ft1-` (the format version), then base 32 with a checksum."""

import base64
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from zlib import crc32

from ftsafe.stress.explorer.schedule import Schedule, Switch

FORMAT = 1


class TokenError(ValueError):
    """A replay token is mangled, or does not fit the code that it was given with."""


class Token(NamedTuple):
    origin: int
    """The fingerprint of the scenario's name, or 0."""
    program: int
    """The fingerprint of the threads' names."""
    schedule: Schedule


def fingerprint(text: str) -> int:
    return crc32(text.encode(errors="replace")) % 16383 + 1


def encode(token: Token) -> str:
    numbers = [token.origin, token.program, token.schedule.first]
    body = bytes(_varints([*numbers, *(number for switch in token.schedule.switches for number in switch)]))
    return f"ft{FORMAT}-{base64.b32encode(body + _checksum(body)).decode().rstrip('=').lower()}"


def decode(text: str) -> Token:
    if not isinstance(text, str):
        raise TypeError(f"replay takes a failure's token, which is a string, not {text!r}")
    tidy = "".join(text.split()).strip("'\"`").lower()
    shown = repr(text if len(text) <= 80 else text[:77] + "...")
    if not (match := re.fullmatch(r"ft([0-9]{1,4})-(.*)", tidy)):
        raise TokenError(f"{shown} is not a replay token: those start with 'ft{FORMAT}-'")
    if int(match[1]) != FORMAT:
        raise TokenError(f"the token {shown} has format {match[1]}, and this version of ftsafe reads format {FORMAT}")
    try:
        raw = base64.b32decode(match[2] + "=" * (-len(match[2]) % 8), casefold=True)
        origin, program, first, *rest = _numbers(raw[:-3])
        switches = tuple(Switch(*fields) for fields in zip(*[iter(rest)] * 4, strict=True))
        token = Token(origin, program, Schedule(first, switches))
        if encode(token) == tidy:
            return token
    except ValueError:
        pass
    raise TokenError(f"the token {shown} is mangled: a character is wrong or missing")


def _checksum(body: bytes) -> bytes:
    return crc32(body).to_bytes(4)[1:]


def _varints(numbers: Iterable[int]) -> Iterator[int]:
    for number in numbers:
        while number > 127:
            yield number & 127 | 128
            number >>= 7
        yield number


def _numbers(body: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in body:
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield number
            number = shift = 0
