"""Settings that are attributes of an object.

A write always goes through to the object, and is also kept in the scope of each flow that it is made for. Reads look
there first, through a descriptor that the object's class gets once two requests could differ. So a program with one
flow of work has the stock classes.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import ref

from ftsafe._code.resolver import class_attribute
from ftsafe._overrides.overrides import Overrides
from ftsafe._process.fork import patching
from ftsafe._settings import callers
from ftsafe._settings.callers import Spelling
from ftsafe._settings.flows import Chain, Flow, block_of, chain_for, clock, lock, setters
from ftsafe._sync.request import block_with, current, lookup

ABSENT: Any = object()
REAL: Any = object()
"""In a scope: whatever the object itself has."""
open_isolated: dict[Flow, None] = {}
"""The blocks that other requests' settings do not reach."""


class Place:
    """Where a setting is kept. It holds its owner weakly."""

    is_derived = False
    """It follows from the others, and cannot be compared."""

    def __init__(self, owner: object, name: str) -> None:
        self.owner: Callable[[], Any] = ref(owner)
        self.name, self.key = name, (id(owner), name)

    def read(self) -> Any:
        return getattr(self.owner(), "__dict__", {}).get(self.name, ABSENT)

    def write(self, value: Any) -> None:
        state = getattr(self.owner(), "__dict__", {})
        state.pop(self.name, None) if value is ABSENT else state.update({self.name: value})

    def split(self) -> None:
        """See to it that reads look in the caller's scopes first."""
        OwnValue.put_on(type(self.owner()), self.name)


class OwnValue:
    """A store that no declared setter makes, such as one inside a call, goes to the value that the caller sees."""

    goes_through = False
    """Whether such a store reaches the object as well."""

    def __init__(self, kind: type, name: str) -> None:
        self.kind, self.name, self.covered = kind, name, vars(kind).get(name, ABSENT)

    @classmethod
    def put_on(cls, kind: type, name: str) -> None:
        with patching:
            if not isinstance(class_attribute(kind, name), OwnValue):
                type.__setattr__(kind, name, cls(kind, name))
                if not hasattr(class_attribute(kind, "__reduce_ex__"), "gives_own_values"):
                    type.__setattr__(kind, "__reduce_ex__", _with_own_values(kind))

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        value = ABSENT
        if owner is not None and (value := lookup((id(owner), self.name), REAL)) is REAL:
            value = owner.__dict__.get(self.name, ABSENT)
        if value is ABSENT and (value := self.covered) is ABSENT:
            return getattr(super(self.kind, kind if owner is None else owner), self.name)
        return value

    def __set__(self, owner: Any, value: Any) -> None:
        scope = block_with(key := (id(owner), self.name))
        if is_own := scope is not None and scope.values.get(key, REAL) is not REAL:
            scope.values[key] = value
        if self.goes_through or not is_own:
            owner.__dict__[self.name] = value

    def __delete__(self, owner: Any) -> None:
        if (slot := _slots.get((id(owner), self.name))) is not None:
            slot.forget()
        if owner.__dict__.pop(self.name, ABSENT) is ABSENT:
            raise AttributeError(self.name)


class _Entry:
    def __init__(self, chain: Chain, value: Any, before: Any) -> None:
        self.chain, self.flow, self.value, self.stamp = chain, chain[0], value, next(clock)
        self.before = before
        """What the flow saw before it first made the setting."""

    def is_used(self) -> bool:
        return self.flow.used_at > self.stamp


class _Slot:
    """What the open flows have set in one place. Its methods need the lock."""

    def __init__(self, place: Place, base: Any) -> None:
        self.place, self.base = place, base
        """What the object would have if they had not."""
        self.entries: dict[Flow, _Entry] = {}
        self._watcher = ref(place.owner(), lambda _: self.forget())  # its id may pass to another object

    def others(self, chain: Chain) -> list[_Entry]:
        block = block_of(chain)
        return [
            each for each in self.entries.copy().values() if each.flow not in chain and block_of(each.chain) is block
        ]

    def enter(self, chain: Chain, value: Any, before: Any) -> None:
        flow, key = chain[0], self.place.key
        if flow.is_open:
            self.entries[flow] = _Entry(chain, value, self.entries[flow].before if flow in self.entries else before)
            flow.values[key], flow.at_the_end[key], setters[flow] = value, partial(self._end, flow), None
            _slots[key] = self

    def drop(self, flow: Flow) -> None:
        self.entries.pop(flow, None)
        flow.values.pop(self.place.key, None)
        flow.at_the_end.pop(self.place.key, None)
        if not self.entries and _slots.get(self.place.key) is self:
            del _slots[self.place.key]

    def forget(self) -> None:
        with lock:
            for flow in list(self.entries):
                self.drop(flow)

    def _end(self, flow: Flow, passes_on: bool) -> None:
        with lock:
            if (entry := self.entries.get(flow)) is None:
                return
            if block_of(entry.chain) is None:
                self.base = entry.value
            if passes_on and not flow.is_block and not entry.is_used():  # so it was meant for the others
                self.replace(entry.chain[1:], only_used=True)
            self.drop(flow)

    def replace(self, chain: Chain, *, only_used: bool) -> None:
        """Have the flows that are a part of `chain` see its value again."""
        for other in self.others(chain):
            if (not chain or chain[0] in other.chain) and (other.is_used() or not only_used):
                self.drop(other.flow)


_slots: dict[Hashable, _Slot] = {}


def values_in(place: Place) -> list[Any]:
    """Return what the open flows have set there."""
    return [entry.value for entry in slot.entries.copy().values()] if (slot := _slots.get(place.key)) else []


def own_values(owner: object) -> dict[str, Any]:
    """Return the attributes of which the caller sees another value than the object has."""
    classes = (vars(kind).copy() for kind in type(owner).__mro__)
    names = [name for members in classes for name, member in members.items() if isinstance(member, OwnValue)]
    own = {name: lookup((id(owner), name), REAL) for name in names}
    seen = {name: getattr(owner, name) for name, value in own.items() if value is not REAL and value is not ABSENT}
    return {name: dict(value) if type(own[name]) is dict else value for name, value in seen.items()}


def _with_own_values(kind: Any) -> Callable[[Any, int], Any]:
    """A copy or a pickle is of the object as the caller sees it."""
    own = vars(kind).get("__reduce_ex__")

    def __reduce_ex__(owner: Any, protocol: int) -> Any:
        parts = own(owner, protocol) if own else super(kind, owner).__reduce_ex__(protocol)
        if current() and type(parts) is tuple and len(parts) > 2 and type(parts[2]) is dict:
            return (*parts[:2], parts[2] | own_values(owner), *parts[3:])
        return parts

    vars(__reduce_ex__)["gives_own_values"] = True
    return __reduce_ex__


def forget_values(place: Place, is_stale: Callable[[Any], object]) -> None:
    with lock:
        if (slot := _slots.get(place.key)) is not None:
            for entry in [each for each in slot.entries.values() if is_stale(each.value)]:
                slot.drop(entry.flow)


def assign(place: Place, value: Any, spelling: Spelling) -> None:
    """Store a plain attribute as a setting."""
    chain = chain_for(spelling.name)
    if not (chain or _slots or open_isolated):
        place.write(value)
        return
    intent = _Intent([place], chain, spelling)
    with lock:
        _split_if_needed([place], chain)
        real = place.read()
        first = _first_seen(place, chain)
        intent.restores &= _is_same(value, getattr(type(place.owner()), place.name, None) if first is ABSENT else first)
        place.write(_record(place, value, real, lookup(place.key, real), chain, intent))


@contextmanager
def setting(
    places: Sequence[Place], spelling: Spelling, *, is_certain: bool = True, reads_them: bool = True
) -> Iterator[None]:
    """Run a setter on the objects themselves, and take what it leaves in `places` as the caller's setting.

    The caller keeps other users of the objects out. Unless it `is_certain`, a run that changes nothing sets nothing.
    """
    chain = chain_for(spelling.name)
    if not (chain or _slots or open_isolated):
        yield
        return
    with lock:
        _split_if_needed(places, chain)
    real, own = [place.read() for place in places], [lookup(place.key, REAL) for place in places]
    seen = [was if mine is REAL else mine for was, mine in zip(real, own, strict=True)]
    try:
        for place, mine in zip(places, own, strict=True):
            if reads_them and mine is not REAL:
                place.write(mine)
        with Overrides({place.key: REAL for place in places}):
            yield
    except BaseException:
        for place, was in zip(places, real, strict=True) if any(mine is not REAL for mine in own) else ():
            place.write(was)
        raise
    new = [place.read() for place in places]
    pairs = [
        pair for place, *pair in zip(places, new, seen if reads_them else real, strict=True) if not place.is_derived
    ]
    is_unchanged = all(_is_same(*pair) for pair in pairs)
    intent = _Intent(places, chain, spelling)
    with lock:
        if is_certain or not is_unchanged:
            intent.restores &= all(
                _is_same(value, _first_seen(place, chain))
                for place, value in zip(places, new, strict=True)
                if not place.is_derived
            )
            real = [_record(*each, chain, intent) for each in zip(places, new, real, seen, strict=True)]
        for place, value, is_there in zip(places, real, new, strict=True):
            if value is not is_there:
                place.write(value)


class _Intent:
    """It is looked into only where another request has made the setting too."""

    def __init__(self, places: Sequence[Place], chain: Chain, spelling: Spelling) -> None:
        slots = [slot for place in places if chain and (slot := _slots.get(place.key))]
        self.is_for_everyone = any(slot.others(chain) for slot in slots) and callers.is_ordered_by_the_program()
        self.restores = any(chain[0] in slot.entries for slot in slots) and callers.may_be_a_restore(spelling)


def _split_if_needed(places: Sequence[Place], chain: Chain) -> None:
    is_hidden = block_of(chain) is not None or bool(open_isolated)
    for place in places:
        slot = _slots.get(place.key)
        if is_hidden or (slot and any(each.flow not in chain for each in slot.entries.copy().values())):
            place.split()


def _first_seen(place: Place, chain: Chain) -> Any:
    slot = _slots.get(place.key)
    return slot.entries[chain[0]].before if slot and chain and chain[0] in slot.entries else REAL


def _record(place: Place, value: Any, real: Any, seen: Any, chain: Chain, intent: _Intent) -> Any:
    """Return what the object is to have."""
    slot, block = _slots.get(place.key) or _Slot(place, real), block_of(chain)
    for each in open_isolated.copy() if block is None else ():
        if not any(place.key in flow.values for flow in (each, *each.outer)):
            slot.enter((each,), real, real)
    slot.replace(chain, only_used=False)
    if intent.is_for_everyone:
        slot.replace(() if block is None else (block,), only_used=True)
    if block is None and (not chain or intent.is_for_everyone):
        slot.base = value
    if intent.restores and not chain[0].is_block:
        # What it saved may have been another request's. So each flow gets what it would have without this one.
        others = sorted(slot.others(chain), key=lambda entry: entry.stamp)
        slot.drop(chain[0])
        for at, flow in list(enumerate(chain))[1:]:
            below = [entry.value for entry in others if flow in entry.chain]
            slot.enter(chain[at:], below[-1] if below else value, seen)
        value = others[-1].value if others else slot.base if len(chain) == 1 else value
    else:
        for at in range(len(chain)):
            slot.enter(chain[at:], value, seen)
    return value if block is None else real


def _is_same(first: Any, second: Any) -> bool:
    """Only plain values are compared, since others may be tensors or have code of their own."""
    if type(first) is not type(second):
        return False
    if type(first) in (list, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if type(first) is dict:
        return first.keys() == second.keys() and all(_is_same(first[key], second[key]) for key in first)
    return first is second or (type(first) in (str, int, float) and first == second)
