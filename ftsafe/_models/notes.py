"""What the barriers have seen of one call. A call that meets none has no notes."""

from collections.abc import Callable
from typing import Any

from ftsafe._code.expressions import Site
from ftsafe._models.parts import Location
from ftsafe._sync.lock import Claim


class Notes:
    def __init__(self) -> None:
        self.reasons: dict[str, None] = {}
        self.holds: set[int] = set()
        """What it wrote in, of that which will still be there for the next call."""
        self.repeated: set[int] = set()
        """What it wrote in with no judgement, since it had that to itself already."""
        self.judged: set[object] = set()
        """The stores that it has its turn for."""
        self.looks: set[object] = set()
        """The second looks for a part, and the compiled modules, that it is done with."""
        self.temporaries: dict[int, object] = {}
        """The last few objects that a loop stored on, and that proved to be no parts."""
        self.skipped: dict[object, Callable[[], None]] = {}
        """For each store of what was already there, the step that makes it again if that is no longer so."""
        self.touched: dict[int, tuple[Location, list[Any] | None]] = {}
        """What may have gained parts, with the keys of the new items where those are known."""
        self.additions: list[tuple[int, object, Site, Claim | None]] = []
        """The statistics that it is half way through adding to: the thread, which one, the store, and its lock."""
        self.stored: dict[str, bool] = {}
        """The attributes that third-party code has stored, and whether the first new value was made from the old."""
