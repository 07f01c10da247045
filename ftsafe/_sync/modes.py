"""What a claim wants of a lock. The claims on one lock have modes of one class."""

from __future__ import annotations

from collections.abc import Mapping, Set

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from typing import Any


class Mode:
    is_read = False
    """Two such modes never conflict."""

    def conflicts(self, other: Any) -> bool:
        """Called under the manager's mutex, so it must be quick, and never raise or wait."""
        raise NotImplementedError

    def only_reads(self) -> bool:
        """`is_read`, for a mode that knows it only once it is complete."""
        return self.is_read

    def complete(self) -> None:
        """Work out what is costly to know. It is called, outside the mutex, before the mode meets another's."""


class Access(Mode):
    """Shared access to some things and exclusive access to others, all granted at once."""

    def __init__(self, reads: Set[object] = frozenset(), writes: Set[object] = frozenset()) -> None:
        self.reads = reads
        """Includes `writes`."""
        self.writes = writes
        self.is_read = not writes

    def conflicts(self, other: Access) -> bool:
        return not (self.writes.isdisjoint(other.reads) and other.writes.isdisjoint(self.reads))


class Values(Mode):
    """Shared by those who agree on every name that both set. None clears every name."""

    def __init__(self, values: Mapping[str, object] | None) -> None:
        self.values = values

    def conflicts(self, other: Values) -> bool:
        mine, theirs = self.values, other.values
        if mine is None or theirs is None:
            return bool(mine or theirs)
        return any(theirs.get(name, value) != value for name, value in mine.items())


def writing(things: Set[object]) -> Access:
    return Access(things, things)


SHARED = Access({None})
EXCLUSIVE = writing({None})
