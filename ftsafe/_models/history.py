"""What has been learnt about a shared object from its calls.

Threads update these records without a lock. A lost update costs a count, or one more turn: a write is caught as it
happens whatever they say.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

if TYPE_CHECKING:
    from ftsafe._models.state import State

_MOST_KINDS = 64
_MOST_REASONS = 8
_LEAST_PATIENCE, _MOST_PATIENCE = 64, 4096


class Write(NamedTuple):
    reason: str
    reaches_config: bool = False
    reaches_modules: bool = True
    """False for what a pipeline or a plain object stores on itself."""
    objects: frozenset[int] = frozenset()
    """The helpers that are written, which another object may have too."""


class Kind:
    """The calls of one method that have the same options set to True."""

    def __init__(self, entry: str, flags: tuple[str, ...], what: str) -> None:
        self.entry, self.flags, self.what = entry, flags, what
        self.version = object()
        """Replaced when the next call needs other access than the last."""
        self.is_new = True
        """No call has run to its end yet."""
        self.is_compiled = False
        """Some of it runs as a compiled graph, where no store can be seen."""
        self.writes: tuple[Write, ...] = ()
        """Why these calls take turns from their start."""
        self.unseen_writes = 0
        """How many calls in a row changed something in code that is not Python."""
        self.assessed: Any = None
        self.turns = 0
        self.reasons: dict[str, None] = {}
        self._patience = self._calls_left = 1

    def count_turn(self, writes: tuple[Write, ...]) -> list[str]:
        """Return the reasons that are new."""
        self.turns += 1
        new = [*{write.reason: None for write in writes if write.reason not in self.reasons}]
        del new[max(_MOST_REASONS - len(self.reasons), 0) :]
        self.reasons.update(dict.fromkeys(new))
        return new

    def wrote(self, write: Write) -> None:
        """Have these calls take turns until some in a row have only read: more of them after each relapse."""
        if not self.is_new:  # so it was not merely setting itself up
            self._patience = min(max(_LEAST_PATIENCE, self._patience * (1 if self.writes else 4)), _MOST_PATIENCE)
        self._calls_left = self._patience
        if write not in self.writes:
            others = [each for each in self.writes if each[:3] != write[:3]]
            # The widest come first, and so are never dropped.
            self.writes = tuple(sorted([write, *others], key=lambda each: each[1:3], reverse=True)[:_MOST_REASONS])
            self.version = object()

    def only_read(self) -> None:
        self._calls_left -= 1
        if self.writes and self._calls_left <= 0:
            self.writes, self.unseen_writes, self.version = (), 0, object()


class History:
    def __init__(self, target: object) -> None:
        self.name = type(target).__name__
        self.weak_class = ref(type(target))
        self.is_shared = False
        """Whether it was given to `share`."""
        self.harmless: frozenset[str] = frozenset()
        self.state: State | None = None
        self.vain_walks = 0
        self.kinds: dict[object, Kind] = {}
        self.first_calls: dict[Any, None] = {}
        """Those in flight that have a picture of the object as they found it."""
        self.changed: set[str] = set()
        """The attributes that some call has given a new value."""
        self.last_stores: dict[str, tuple[object, bool]] = {}
        self.was_warned_about = False

    def kind_of(self, entry: str, options: Mapping[str, object]) -> Kind:
        flags = [name for name, value in options.items() if value is True]
        key = (entry, *sorted(flags)) if flags else entry
        if (kind := self.kinds.get(key)) is None:
            key, flags = (key, flags) if len(self.kinds) < _MOST_KINDS else (entry, [])
            kind = self.kinds.setdefault(key, Kind(entry, tuple(sorted(flags)), f"{self.name}.{entry}()"))
        return kind

    def start_afresh(self) -> None:
        """The object has parts of new classes, or new settings, so each kind of call is new again."""
        for kind in list(self.kinds.values()):
            kind.is_new, kind.version = True, object()


class _Histories:
    """By identity. An object that cannot be referred to weakly is kept alive, so that its id stays its own."""

    def __init__(self) -> None:
        self.by_id: dict[int, History] = {}
        self._anchors: dict[int, object] = {}

    def __getitem__(self, target: object) -> History:
        if (history := self.by_id.get(key := id(target))) is None:
            by_id, anchors = self.by_id, self._anchors
            try:
                anchors.setdefault(key, ref(target, lambda _: (by_id.pop(key, None), anchors.pop(key, None))))
            except TypeError:
                anchors[key] = target
            history = by_id.setdefault(key, History(target))
        return history

    def get(self, target: object) -> History | None:
        return self.by_id.get(id(target))


histories = _Histories()


def turns_taken() -> list[dict[str, Any]]:
    """Return a record for each living shared object that has been called.

    A call counts if it needed the object to itself, whether or not anybody had to wait. One that is merely predicted
    to write counts only if another call was about.
    """
    return [
        {"model": history.name, "turns": [_turns_of(kind) for kind in kinds if kind.turns]}
        for history in list(histories.by_id.values())
        if (kinds := list(history.kinds.values()))
    ]


def _turns_of(kind: Kind) -> dict[str, Any]:
    call = f"{kind.entry}({', '.join(f'{flag}=True' for flag in kind.flags)})"
    return {"call": call, "count": kind.turns, "reasons": list(kind.reasons)}
