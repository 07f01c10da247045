"""A shared object's parts: all that its attributes lead to, and their classes. They are what a call can reach.

An id on record may have passed to another object, so a barrier that finds one checks that the way to it is still there.
A part that is not on record is the dangerous case, and these keep the record whole:

- a call that stores on a part has that part walked again as it ends;
- an assignment on a module, from anywhere, has that module walked again before the next call;
- an `exclusive` block has everything that it held walked again;
- the first store of a call that seems to go elsewhere has the helpers and containers looked at again.
"""

from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from ftsafe._code.resolver import UNKNOWN, Target, attribute_of, is_plain_key, item_of, own_attributes
from ftsafe._models.contents import ATOMS, Sort, attributes_in, can_be_a_part, items_of, key_of, sort_of
from ftsafe._models.history import History, histories
from ftsafe._models.record import DICTS, LOOSE, Place, Record
from ftsafe._process.fork import LeafLock
from ftsafe._sync.modes import Access
from ftsafe._torch import names, watched
from ftsafe._torch.tensors import memory_of

Path = list[tuple[Any, str]]
"""The objects from the root down, each with the attribute that leads on, or "" for an item."""

_SECOND_LOOK = 24
"""How many known helpers and containers one call looks at again, with twice as many below them. They rotate."""
_last_forgetting = object()


class Location(NamedTuple):
    path: Path
    value: Any


class Parts(Record, Access):
    """It is also the mode of a call that only reads."""

    def __init__(self, root: Callable[[], Any], walking: LeafLock | None = None) -> None:
        Record.__init__(self, root, walking or LeafLock())
        Access.__init__(self, self.keys)
        self.may_hide_a_cache = False
        """Code that is not watched yet could be given a part that has been put into one of its containers."""
        self._is_complete, self._next_loose = False, 0
        self._walk([(value := root(), (None, "", id(value)))])
        if not isinstance(value, Module):
            self._loose = {id(value): self.places[id(value)], **self._loose}
        self._size = len(self.keys)

    def complete(self) -> None:
        """Add the weights and large containers, which a call that stores nothing and meets no writer never needs."""
        if not self._is_complete:
            with self._walking:
                if not self._is_complete:
                    self._is_whole, found = True, dict[int, Place]()
                    for key, reference in list(self.modules.items()):
                        if (module := reference()) is not None and key in self.places:
                            self._add_weights(module.__dict__, self.places[key], found)
                    self._publish(found)
                    self._walk(self._fetch(self._put_off.values()))
                    self._size, self._is_complete = len(self.keys), True

    def catch_up(self) -> bool:
        """Walk the modules that have changed. False if it is better to start afresh."""
        count, keys = len(self.modules), list(self.changed.copy())
        if not all(key in self.modules for key in keys):
            return False
        self.changed["busy"] = True  # or another thread would take the record for whole
        for key in keys:
            del self.changed[key]
        self._walk(self._fetch(self.places[key] for key in keys), 2 * _SECOND_LOOK)
        if count != len(self.modules) or self._is_mostly_stale():
            return False
        del self.changed["busy"]
        return True

    def _is_mostly_stale(self) -> bool:
        return len(self.keys) > 2 * self._size + 1024

    def has_loose_parts(self) -> bool:
        return bool(self._loose)

    def look_again(self) -> None:
        """Find what code outside any call has put into the helpers and containers."""
        if len(loose := list(self._loose.values())) > _SECOND_LOOK:
            start = self._next_loose = (self._next_loose + _SECOND_LOOK) % len(loose)
            loose = (loose[start:] + loose[:start])[:_SECOND_LOOK]
        if loose:
            self._walk(self._fetch(loose), 2 * _SECOND_LOOK)

    def walk_below(self, location: Location, keys: Iterable[Any] | None) -> None:
        """Walk a part again. `keys` are those of a container's items that may be new, or None if they are not known."""
        value, path = location.value, location.path
        place: Any = self.places.get(id(path[0][0] if path else value))
        for (_, name), holder in zip(path, [*(holder for holder, _ in path[1:]), value], strict=False):
            place = (place, name, id(holder)) if name else self.places.get(id(holder), (place, name, id(holder)))
        if place is not None:
            if keys is None:
                self._lengths.pop(id(value), None)
            items = ((key, item_of(value, key)) for key in keys or () if is_plain_key(key))
            more = [(item, (place, (key,), id(item))) for key, item in items if can_be_a_part(item)]
            self._walk([(value, place), *more], 2 * _SECOND_LOOK)
            if self._is_mostly_stale():
                self.expire()

    def walk_again(self, keys: Set[int]) -> None:
        """Walk these modules and helpers again, and the modules whose tables are among them."""
        places = (place for key in keys - self._memory_keys if (place := self.places.get(key)))
        holders = {id(each): each for each in (place[0] if place[1] in DICTS else place for place in places)}
        self._walk(self._fetch(holders.values()), 0)
        if self._is_mostly_stale():
            self.expire()

    def lacks(self, value: Any) -> bool:
        """Say, quickly, that a plain tensor, container or helper is not on record."""
        if id(value) in self.keys:
            return False
        if (kind := type(value)) is Tensor:
            return memory_of(value) not in self.keys and not self.arrays
        return kind in ATOMS or kind is list or kind is dict or sort_of(kind) in LOOSE

    def locate(self, target: Target) -> Location | None:
        """Return the way to a target, if it is a part. What a known part leads to is one too, even if it is new."""
        trail, first = target.trail, len(target.trail)
        way = [*(holder for holder, _ in trail), target.value]
        while first and can_be_a_part(way[first]):  # what a `threading.local` holds is no part, whoever holds that
            first -= 1
        for position in range(first, len(way)):
            if (place := self._place_of(way[position])) is not None and (found := self._follow(place)) is not None:
                rest = trail[position:]
                return Location([*found.path, *rest], target.value if rest else found.value)
        return None

    def _place_of(self, value: Any) -> Place | None:
        if (place := self.places.get(id(value))) is not None or sort_of(type(value)) is not Sort.MEMORY:
            return place
        if (place := self.places.get(key_of(value))) is not None or not (self.arrays and watched.is_tensor(value)):
            return place
        # `torch.from_numpy` gives a tensor that keeps no visible reference to its array.
        address = (watched.memory_of(value) or (0, 0))[1]
        return next((place for place, span in list(self.arrays.values()) if address in span), None)

    def _follow(self, place: Place) -> Location | None:
        steps = [place]
        while steps[-1][0] is not None:
            steps.append(steps[-1][0])
        path: Path = []
        holder = UNKNOWN
        for above, way, key in reversed(steps):
            if reference := self.modules.get(key) or self.classes.get(key):
                item = reference()
            else:
                item = self.root() if above is None else _item_in(holder, way, key)
            if item is None:
                if self.places.get(place[2]) is place and place[2] not in self.modules:
                    self.places.pop(place[2], None)
                    self.keys.discard(place[2])
                return None
            path += [(holder, way if type(way) is str else "")] if above is not None else ()
            holder = item
        return Location(path, holder)

    def _fetch(self, places: Iterable[Place]) -> list[tuple[Any, Place]]:
        found = []
        for place in places:
            above, name, key = place
            if (reference := self.modules.get(key)) is not None:
                value = reference()
            elif above is not None and (reference := self.modules.get(above[2])) is not None:
                value = own_attributes(reference()).get(name)
            else:
                value = getattr(self._follow(place), "value", None)
            if id(value) == key:
                found.append((value, place))
        return found

    def tensors(self) -> list[tuple[str, Any]]:
        """Return the buffers, and the other tensors and arrays that are attributes."""
        buffers = (own_attributes(self.modules[key]()).get(names.BUFFERS) for key in list(self._with_buffers))
        found = [item for table in buffers if table for item in list(table.items()) if item[1] is not None]
        return found + [(place[1], value) for value, place in self._fetch(list(self._tensors.values()))]

    def is_trainable(self) -> bool:
        tables = (own_attributes(reference()).get(names.PARAMETERS) for reference in list(self.modules.values()))
        weights = (weight for table in tables if table for weight in list(table.values()) if weight is not None)
        return any(watched.describe(weight, "requires_grad") for weight in weights)

    def living(self) -> list[Any]:
        """Return the modules and helpers."""
        found = (self._follow(place) for place in list(self.places.values()))
        return [each.value for each in found if each and sort_of(type(each.value)) in (Sort.MODULE, Sort.HELPER)]

    def among(self, keys: Set[object]) -> Iterator[Any]:
        """Yield the parts that have these keys."""
        places = (place for key in list(keys) if (place := self.places.get(key)) and key not in self.classes)  # type: ignore[call-overload]
        yield from (value for value, _ in self._fetch(places))

    def everything(self) -> Set[int]:
        """Return what a call holds when it may write anywhere: the modules and helpers.

        Classes, tables and weights would keep out replicas too, and every other model of a class that has a table.
        """
        self.complete()
        return {id(self.root()), *self.modules.copy(), *(self._helpers & self.keys)}


def _item_in(holder: Any, way: Any, key: int) -> Any:
    """Return the part with this key that `holder` has at `way`, or None."""
    if type(way) is str and way:
        is_function = sort_of(type(holder)) is Sort.FUNCTION
        found = [dict(attributes_in(holder)).get(way) if is_function else attribute_of(holder, way)]
    elif sort_of(type(holder)) is not Sort.CONTAINER:
        return None
    elif way and (key in (id(item := item_of(holder, way[0])), key_of(item)) or issubclass(type(holder), dict)):
        found = [item]
    else:  # a list's items move up and down
        found = items_of(holder)
    ids = list(map(id, found))
    return found[ids.index(key)] if key in ids else next((each for each in found if key_of(each) == key), None)


def parts_of(history: History) -> Parts:
    parts: Parts | None = history.parts
    if parts is None or parts.changed:
        with history.walking:
            if (parts := history.parts) is None or (parts.changed and not parts.catch_up()):
                before = _last_forgetting
                parts = history.parts = Parts(history.target, history.walking)
                if before is not _last_forgetting:  # a block that may have been changing it has ended meanwhile
                    parts.expire()
    return parts


def forget_parts(keys: Set[object]) -> None:
    """Have the objects that reach any of `keys` walked afresh."""
    global _last_forgetting
    _last_forgetting = object()
    for history in list(histories.by_id.values()):
        if (parts := history.parts) is not None and not parts.keys.isdisjoint(keys):
            parts.expire()
