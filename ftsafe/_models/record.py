"""The walk that finds a shared object's parts, and its record of where each one was.

Only ids are kept, so nothing is kept alive. Nothing here runs the program's own code.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any
from weakref import ref

from torch.nn import Module, Parameter

from ftsafe._code.resolver import is_array, is_plain_key, own_attributes
from ftsafe._libraries import home_of_class, is_third_party
from ftsafe._models.contents import (
    ATOMS,
    Sort,
    attributes_in,
    entries_of,
    items_of,
    key_of,
    length_of,
    sort_of,
)
from ftsafe._models.history import histories, reference_to
from ftsafe._process.fork import LeafLock
from ftsafe._torch import names
from ftsafe._torch.tensors import memory_of

Place = tuple[Any, Any, int]
"""The holder's place or None, the way from there, and the part's key. The way is an attribute's name or, for an item,
"" or a tuple that holds its key or position."""

TABLES = (names.CHILDREN, names.PARAMETERS, names.BUFFERS)
LOOSE = (Sort.HELPER, Sort.CONTAINER)
_BOOKKEEPING = frozenset(vars(Module())) | {names.COMPILED_CALL}
_HOOKS = names.FORWARD_HOOKS
_MODULE, _WEIGHTS, DICTS = Sort.MODULE, TABLES[1:], (*TABLES, *_HOOKS)
_LARGE = 256
"""A larger container is walked only once a store has to be judged, and after that only where it has grown."""
_LAST_ITEMS = 8


class _Changes(dict[Any, Any]):
    """The ids of the modules to walk again. With any other key, the whole record is out of date.

    Other threads add to it. Iterate over a copy: `list` is atomic only for a dict that is no subclass.
    """


_changes_by_module: dict[int, tuple[ref[_Changes], ...]] = {}
"""Swept now and then. A finalizer could keep it exact, but Python drops a Ctrl-C that comes in one."""
_sweep_at = 4096
_lock = LeafLock()


def notice_change(module: object) -> None:
    for reference in _changes_by_module.get(id(module), ()):
        if (changed := reference()) is not None:
            changed[id(module)] = True


def is_a_part(module: object) -> bool:
    """False only if it is none. True may be out of date."""
    return id(module) in _changes_by_module


def _subscribe(changed: _Changes, keys: list[int]) -> None:
    global _sweep_at
    table, own = _changes_by_module, (ref(changed),)
    with _lock:
        if len(table) > _sweep_at:
            for key in [key for key, references in table.items() if all(each() is None for each in references)]:
                del table[key]
            _sweep_at = 2 * (len(table) + len(keys)) + 4096
        before: object = None
        after: tuple[ref[_Changes], ...] = own
        for key in keys:
            if (others := table.get(key, ())) is not before:  # most have the same subscribers as the last
                before, after = others, (*(each for each in others if each() is not None), *own)
            table[key] = after


class Record:
    def __init__(self, root: Callable[[], Any], walking: LeafLock) -> None:
        self.root, self._walking = root, walking
        self.keys: set[int] = set()
        self.places: dict[int, Place] = {}
        self.modules: dict[int, ref[Module]] = {}
        self.classes: dict[int, ref[type]] = {}
        """With their bases."""
        self.own_classes: set[ref[type]] = set()
        """Those that some part is a direct instance of."""
        self.functions: dict[int, ref[Any]] = {}
        """Hooks and other callables that the parts hold."""
        self.covered: set[int] = set()
        """The modules and shared objects. Unlike other keys, none of these can pass to another object unnoticed."""
        self._shared: dict[int, object] = {}
        self.arrays: dict[int, tuple[Place, range]] = {}
        """With their addresses."""
        self.harmless: set[str] = set()
        self.aliased: set[int] = set()
        """The keys of the parts that more than one way leads to."""
        self.changed = _Changes()
        self.derived: dict[object, Any] = {}
        """What has been worked out from the classes and functions. It is replaced when there are more of them."""
        self._loose: dict[int, Place] = {}
        """The helpers and containers that can gain a part with nothing to announce it."""
        self._tensors: dict[int, Place] = {}
        """The tensors and arrays that are plain attributes."""
        self._with_buffers: set[int] = set()
        self._helpers: set[int] = set()
        self._memory_keys: set[int] = set()
        self._lengths: dict[int, int] = {}
        self._put_off: dict[int, Place] = {}
        self._is_whole = False
        self._on_death = partial(self.changed.__setitem__, None)

    def expire(self) -> None:
        self.changed[None] = True

    def _walk(self, pending: list[tuple[Any, Place]], budget: float = float("inf")) -> None:
        """Record `pending` and all that is new below them. Known helpers are entered too, `budget` of them at most."""
        try:
            with self._walking:
                code, count = (len(self.classes), len(self.functions)), len(self.modules)
                self._publish(self._find(pending, budget))
                if len(self.modules) > count:
                    self.covered.update(new := list(self.modules)[count:])
                    _subscribe(self.changed, new)
                if code != (len(self.classes), len(self.functions)):
                    self.derived = {}
        except BaseException:  # an interruption must not leave half a record
            self.expire()
            raise

    def _publish(self, found: dict[int, Place]) -> None:
        self.places.update(found)
        self.keys.update(found)

    def _find(self, pending: list[tuple[Any, Place]], budget: float) -> dict[int, Place]:
        places, modules, known = self.places, self.modules, histories.by_id
        seen, found, sorts = {id(value) for value, _ in pending}, dict[int, Place](), dict[type, Sort]()

        starts = frozenset(seen)

        def sort_by_class(kind: type) -> Sort:
            sort = sorts[kind] = sort_of(kind)
            if Sort.MODULE <= sort <= Sort.CONTAINER and home_of_class(kind) != "builtins":
                pending.extend(self._add_class(kind))
            return sort

        for value, place in pending:
            found[key := place[2]] = place
            if key in known:
                self._add_shared(value)
            if (sort := sorts[kind] if (kind := type(value)) in sorts else sort_by_class(kind)) is _MODULE:
                held = self._add_module(value, place, found)
            else:
                held = self._add_other(value, sort, place, found)
            for way, item in held:
                item_sort = sorts[item_kind] if (item_kind := type(item)) in sorts else sort_by_class(item_kind)
                if not item_sort:
                    if issubclass(item_kind, type) and is_third_party(home_of_class(item)):
                        pending += self._add_bases(item)
                    continue
                if (item_key := id(item)) in seen:
                    if item_key not in starts:
                        self.aliased.add(item_key)
                    continue
                if item_sort is _MODULE:
                    if item_key in modules and modules[item_key]() is item:
                        continue
                elif way in self.harmless or _is_constant(item) or (item_key in places and (budget := budget - 1) < 0):
                    continue
                elif sort is _MODULE and item_sort in LOOSE and _is_the_programs(kind, item_kind):
                    self._loose[item_key] = place, way, item_key
                seen.add(item_key)
                pending.append((item, (place, way, item_key)))
        return found

    def _add_module(self, module: Any, place: Place, found: dict[int, Place]) -> list[tuple[Any, Any]]:
        state, key = module.__dict__, place[2]
        if key not in self.modules or self.modules[key]() is not module:
            self.modules[key] = ref(module, self._on_death)
        if self._is_whole:
            self._add_weights(state, place, found)
        state, held = state.copy(), []
        for name in state.keys() - _BOOKKEEPING:
            if type(value := state[name]) not in ATOMS:
                held.append((name, value))
        if state.get(names.BUFFERS):
            self._with_buffers.add(key)
        if children := state.get(names.CHILDREN):
            held += list(children.items())
        for name in _HOOKS:
            if isinstance(hooks := state.get(name), dict):
                # What they hold is their owner's. An OrderedDict's own iterator raises if another thread adds one.
                for hook in list(dict.values(hooks)):
                    self._add_function(hook)
        return held

    def _add_shared(self, value: Any) -> None:
        self.harmless |= getattr(histories.get(value), "harmless", set())
        self._shared[id(value)] = reference_to(value, self._on_death)
        self.covered.add(id(value))

    def _add_weights(self, state: dict[str, Any], place: Place, found: dict[int, Place]) -> None:
        found[id(state)] = place, "__dict__", id(state)
        for table in DICTS:
            if held := state.get(table):  # one that is empty is found by its name, in the store that fills it
                found[id(held)] = place, table, id(held)
                for name, tensor in list(held.items()) if table in _WEIGHTS else ():
                    if tensor is not None:
                        self._add_memory(id(tensor), memory_of(tensor), place, name, found)

    def _add_memory(self, identity: int, key: int, above: Place, way: Any, found: dict[int, Place]) -> None:
        """A tensor is known by its id as well, which lasts when its `data` is replaced."""
        if (key in found and key != identity) or (key in self.places and identity not in self.places):
            self.aliased.add(key)
        found[identity], found[key] = (above, way, identity), (above, way, key)
        self._memory_keys.update((identity, key))

    def _add_other(self, value: Any, sort: Sort, place: Place, found: dict[int, Place]) -> Any:
        if type(value) in (dict, list):  # the rows of a table
            row = value.copy() if len(value) <= _LARGE else None
            if row is not None and ATOMS.issuperset(map(type, row.values() if type(row) is dict else row)):
                return ()
        elif sort is Sort.MEMORY:
            self._add_memory(id(value), key_of(value), place[0], place[1], found)
            if place[1] and type(place[1]) is str and not issubclass(type(value), Parameter):
                self._tensors[id(value)] = place
                if is_array(value) and value.flags.forc:
                    self.arrays[id(value)] = place, range(start := value.ctypes.data, start + value.nbytes)
            return ()
        if sort is Sort.FUNCTION:
            self._add_function(value)
            del found[place[2]]  # many models may hold one function
        elif sort is Sort.HELPER:
            self._helpers.add(id(value))
            if state := own_attributes(value):
                found[id(state)] = place, "__dict__", id(state)
        return (
            [*attributes_in(value), *self._items_to_walk(value, place)]
            if sort is Sort.CONTAINER
            else attributes_in(value)
        )

    def _items_to_walk(self, container: Any, place: Place) -> list[tuple[Any, Any]]:
        if (length := length_of(container)) <= _LARGE:
            return [("", item) for item in items_of(container) if type(item) not in ATOMS]
        if self._is_whole:
            before, self._lengths[id(container)] = self._lengths.get(id(container), 0), length
            last = max(length - before, 0) + _LAST_ITEMS if before else None
        else:
            self._put_off[id(container)] = place
            last = _LAST_ITEMS  # for their classes
        if ATOMS.issuperset(map(type, items_of(container, last))):
            return []
        return [((key,) if is_plain_key(key) else "", item) for key, item in entries_of(container, last)]

    def _add_function(self, function: Any) -> None:
        while type(function) in (MethodType, partial):
            function = function.__func__ if type(function) is MethodType else function.func
        if type(function).__weakrefoffset__:  # by its code, since each request may bring a new closure
            self.functions[id(function.__code__ if type(function) is FunctionType else type(function))] = ref(function)

    def _add_class(self, kind: type) -> list[tuple[Any, Place]]:
        """Return the classes whose attributes are to be walked. A library's have only settings."""
        if (reference := ref(kind)) in self.own_classes:
            return []
        self.own_classes.add(reference)
        return self._add_bases(kind)

    def _add_bases(self, kind: type) -> list[tuple[Any, Place]]:
        new = {id(base): base for base in kind.__mro__ if id(base) not in self.classes}
        self.classes |= {key: ref(base) for key, base in new.items()}
        self._publish(places := {key: (None, "", key) for key in new})
        with_state = [key for key, base in new.items() if is_third_party(home_of_class(base)) and attributes_in(base)]
        self._loose |= {key: places[key] for key in with_state}
        return [(new[key], places[key]) for key in with_state]


def _is_constant(value: Any) -> bool:
    return type(value) is tuple and ATOMS.issuperset(map(type, value))


def _is_the_programs(holder: type, item: type) -> bool:
    """The libraries' own tables hold names and numbers, and would use up every second look."""
    return is_third_party(home_of_class(holder)) or is_third_party(home_of_class(item))
