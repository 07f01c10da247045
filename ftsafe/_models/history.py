"""What has been learnt about a shared object from its calls.

Threads update these records without a lock. A lost update costs one more turn or one more upgrade: a write is caught as
it happens whatever they say.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any
from weakref import ref

from ftsafe._models import facts
from ftsafe._process.fork import LeafLock

_MOST_SIGNATURES = 64
_MOST_REASONS = 8
_counting = LeafLock()
_totals = Counter[tuple[str, str]]()
"""The turns by class and call, those of objects that are gone included."""


class Signature:
    """The calls of one method that are given the same options, and have the same ones set to True."""

    def __init__(self, model: str, entry: str, names: Iterable[str] = (), flags: Iterable[str] = ()) -> None:
        self.model, self.entry, self.names, self.flags = model, entry, frozenset(names), frozenset(flags)
        self.what = f"{model}.{entry}()"
        self.label = f"{entry}({', '.join(f'{flag}=True' for flag in sorted(self.flags))})"
        self.other_models = self.names & facts.options_with_models
        self.is_new = True
        """No call has run to its end yet."""
        self.holds: frozenset[int] = frozenset()
        """What the last call wrote. The next has it to itself from the start, and so needs no upgrade."""
        self.why: tuple[str, ...] = ()
        """The reasons for that."""
        self.written: frozenset[str] | None = frozenset()
        """The plain attributes that its calls have written, or None if they have written more."""
        self.likely_writes: list[str] | None = None
        self.overhead = 0.0
        """If the barriers made up most of a call: the seconds that they took. Such calls run alone and unwatched."""
        self.waits_for_threads = False
        """Through a queue, a barrier or the like."""
        self.is_compiled = self.has_written_unseen = False
        self.turns = 0
        self.reasons: dict[str, None] = {}

    def count_turn(self, reasons: Iterable[str]) -> list[str]:
        """Return the reasons that are new."""
        with _counting:
            _totals[self.model, self.label] += 1
            self.turns += 1
            new = [reason for reason in reasons if reason not in self.reasons][: _MOST_REASONS - len(self.reasons)]
            self.reasons.update(dict.fromkeys(new))
        return new


class History:
    def __init__(self, target: Callable[[], Any]) -> None:
        self.target = target
        self.name = type(target()).__name__
        self.is_shared = False
        """Whether it was given to `share`."""
        self.harmless: frozenset[str] = frozenset()
        self.parts: Any = None
        """See `parts.parts_of`."""
        self.walking = LeafLock()
        self.signatures: dict[object, Signature] = {}
        self.last_write = object()
        """Replaced whenever a call stores to the object."""
        self.last_stores: dict[str, tuple[object, bool]] = {}
        self.warnings: dict[str, object] = {}

    def signature_of(self, entry: str, options: Mapping[str, object]) -> Signature:
        given = [(name, True) if value is True else name for name, value in options.items() if value is not None]
        key: object = (entry, *given) if given else entry
        if (signature := self.signatures.get(key)) is None:
            if len(self.signatures) >= _MOST_SIGNATURES:
                key, options = (
                    (entry, None),
                    {name: options[name] for name in options.keys() & facts.options_with_models},
                )
            names = (name for name, value in options.items() if value is not None)
            flags = (name for name, value in options.items() if value is True)
            signature = self.signatures.setdefault(key, Signature(self.name, entry, names, flags))
        return signature

    def is_first_warning(self, topic: str) -> bool:
        return self.warnings.setdefault(topic, mark := object()) is mark


class _Histories:
    """By identity. An object that cannot be referred to weakly is kept alive, so that its id stays its own."""

    def __init__(self) -> None:
        self.by_id: dict[int, History] = {}

    def __getitem__(self, target: object) -> History:
        if (history := self.by_id.get(key := id(target))) is None:
            history = self.by_id.setdefault(key, History(reference_to(target, partial(self.by_id.pop, key))))
        return history

    def get(self, target: object) -> History | None:
        return self.by_id.get(id(target))


def reference_to(target: object, on_death: Callable[[Any], object] | None = None) -> Callable[[], Any]:
    return ref(target, on_death) if type(target).__weakrefoffset__ else lambda: target


histories = _Histories()


def turns_taken() -> list[dict[str, Any]]:
    """Return a record for each living object that was called. Those that are gone have one for each class.

    A call counts if it needed anything to itself, whether or not anybody had to wait.
    """
    with _counting:
        living = [(each.name, list(each.signatures.values())) for each in list(histories.by_id.values())]
        records = [(name, _turns_of(signatures)) for name, signatures in living if signatures]
        gone = _totals.copy()
    for name, turns in records:
        gone.subtract({(name, each["call"]): each["count"] for each in turns})
    former: dict[str, list[dict[str, Any]]] = {}
    for (name, call), count in (+gone).items():
        former.setdefault(name, []).append({"call": call, "count": count, "reasons": []})
    return [{"model": name, "turns": turns} for name, turns in (*former.items(), *records)]


def _turns_of(signatures: list[Signature]) -> list[dict[str, Any]]:
    by_label: dict[str, dict[str, Any]] = {}
    for each in signatures:
        if each.turns:
            turns = by_label.setdefault(each.label, {"call": each.label, "count": 0, "reasons": []})
            turns["count"] += each.turns
            turns["reasons"] = list({**dict.fromkeys(turns["reasons"]), **each.reasons})
    return list(by_label.values())
