"""A lock for any object, kept outside it so that deepcopy and pickle never meet it."""

from ftsafe._sync.lock import Claim, Lock
from ftsafe._sync.modes import writing

objects = Lock("an object that another thread is changing")


def locked(*owners: object, what: str = "") -> Claim:
    """Return a block that has all of `owners` to itself. A request's blocks nest."""
    return Claim(objects, writing(set(map(id, owners))), what or "a change of a shared object")
