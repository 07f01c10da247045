"""A lock for any object, kept outside it so that deepcopy and pickle never meet it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ftsafe._sync.lock import Claim, Lock
from ftsafe._sync.modes import writing

objects = Lock("an object that another thread is changing")


def locked(*owners: object, what: str = "") -> Claim:
    """Return a block that has all of `owners` to itself. A request's blocks nest."""
    return Claim(objects, writing(set(map(id, owners))), what or "a change of a shared object")


_holders: list[tuple[type, Callable[[Any], Iterator[Claim]]]] = []


def hold_in_blocks(kind: type, claims: Callable[[Any], Iterator[Claim]]) -> Callable[[], None]:
    """Say which claims keep calls out of an object that has a lock of its own. Returns the step that undoes this."""
    _holders.append((kind, claims))
    return partial(_holders.remove, (kind, claims))


def claims_that_hold(target: object) -> Iterator[Claim] | None:
    return next((claims(target) for kind, claims in _holders.copy() if isinstance(target, kind)), None)
