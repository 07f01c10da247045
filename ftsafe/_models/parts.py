"""A shared object's parts: all that its attributes lead to, and their classes. They are what a call can reach.

Only ids are kept, so nothing is kept alive. An id may have passed to another object, so a barrier that finds one checks
that the way to it is still there. A part that is not found is the dangerous case, and these keep the record whole:

- a call that stores on a part has that part walked again as it ends;
- an assignment on a module, from anywhere, has that module walked again before the next call;
- an `exclusive` block has everything that it held walked again;
- the first store of a call that seems to go elsewhere has the helpers and containers looked at again.
"""

from collections.abc import Callable, Iterable, Set
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor
from torch.nn import Module, Parameter

from ftsafe._code.resolver import UNKNOWN, Target, attribute_of, is_array, item_of, own_attributes
from ftsafe._libraries import is_third_party
from ftsafe._models.contents import ATOMS, Sort, attributes_in, can_be_a_part, items_of, key_of, length_of, sort_of
from ftsafe._models.history import History, histories
from ftsafe._process.fork import LeafLock
from ftsafe._sync.modes import Access
from ftsafe._torch import names, watched
from ftsafe._torch.tensors import memory_of

Place = tuple[Any, str, int]
"""The holder's place or None, the attribute or "" for an item, and the part's key."""
Path = list[tuple[Any, str]]
"""The objects from the root down, each with the attribute that leads on."""

TABLES = (names.CHILDREN, names.PARAMETERS, names.BUFFERS)
_BOOKKEEPING = frozenset(vars(Module())) | {names.COMPILED_CALL}
_HOOKS = tuple(name for name in vars(Module()) if name.endswith(("forward_hooks", "forward_pre_hooks")))
_MODULE, _LOOSE = Sort.MODULE, (Sort.HELPER, Sort.CONTAINER)
_WEIGHTS, _DICTS = TABLES[1:], (*TABLES, *_HOOKS)
_LARGE = 256
"""A larger container is walked only once a store has to be judged, and after that only where it has grown."""
_SECOND_LOOK = 48
"""How many known helpers and containers one call looks at again. A larger object's take it in turns."""

_changes_by_module: dict[int, tuple[dict[int, bool], ...]] = {}
_lock = LeafLock()


class Location(NamedTuple):
    path: Path
    value: Any


class Parts(Access):
    """It is also the mode of a call that only reads."""

    def __init__(self, history: History | None, root: Callable[[], Any]) -> None:
        self.keys: set[int] = set()
        super().__init__(self.keys)
        self.root, self._walking = root, history.walking if history else LeafLock()
        self.places: dict[int, Place] = {}
        self.modules: dict[int, ref[Module]] = {}
        self.classes: dict[int, ref[type]] = {}
        """With their bases."""
        self.own_classes: set[ref[type]] = set()
        """Those that some part is a direct instance of."""
        self.functions: dict[int, ref[Any]] = {}
        """Hooks and other callables that the parts hold."""
        self.memory: dict[int, Place] = {}
        """Tensors and arrays that are attributes of something, but for parameters."""
        self.harmless: set[str] = set()
        self.changed: dict[Any, Any] = {}
        """The modules to walk again. With any other key, all is out of date."""
        self.derived: dict[object, Any] = {}
        """What has been worked out from the classes and functions. It is replaced when there are more of them."""
        self.is_complete = False
        self.may_hide_a_cache = False
        """Code that is not watched yet could be given a part that has been put into one of its containers."""
        self._loose: dict[int, Place] = {}
        self._next_loose = 0
        self._with_buffers: set[int] = set()
        self.arrays: dict[int, tuple[Place, range]] = {}
        self._memory_keys: set[int] = set()
        self._lengths: dict[int, int] = {}
        self._put_off: list[Place] = []
        self._on_death = partial(self.changed.__setitem__, None)
        self._walk([(value := root(), (None, "", id(value)))])
        if not isinstance(value, Module):
            self._loose = {id(value): self.places[id(value)], **self._loose}
        self._size = len(self.keys)

    def __del__(self, table: Any = _changes_by_module, lock: Any = _lock) -> None:
        with lock:
            for key in self.modules:
                if others := tuple(each for each in table.get(key, ()) if each is not self.changed):
                    table[key] = others
                else:
                    table.pop(key, None)

    def complete(self) -> None:
        """Add the weights and the large containers, which a call that stores nothing and meets no writer never needs."""
        if not self.is_complete:
            with self._walking:
                if not self.is_complete:
                    found: dict[int, Place] = {}
                    for key, reference in list(self.modules.items()):
                        if (module := reference()) is not None:
                            self._add_weights(module.__dict__, self.places[key], found)
                    self.places.update(found)
                    self.keys.update(found)
                    self._walk(self._fetch(self._put_off), is_whole=True)
                    self._size, self.is_complete = len(self.keys), True

    def catch_up(self) -> bool:
        """Walk the modules that have changed. False if it is better to start afresh."""
        count = len(self.modules)
        for key in list(self.changed):
            if key not in self.modules:
                return False
            del self.changed[key]
            self._walk(self._fetch([self.places[key]]))
        return count == len(self.modules) and len(self.keys) < 2 * self._size + 1024

    def has_loose_parts(self) -> bool:
        """Say whether there are helpers or containers that can gain a part with nothing to announce it."""
        return bool(self._loose)

    def look_again(self) -> None:
        """Find what code outside any call has put into the helpers and containers."""
        self.complete()
        if len(loose := list(self._loose.values())) > _SECOND_LOOK // 2:
            start = self._next_loose = (self._next_loose + _SECOND_LOOK // 2) % len(loose)
            loose = (loose[start:] + loose[:start])[: _SECOND_LOOK // 2]
        self._walk(self._fetch(loose), budget=_SECOND_LOOK)

    def walk_below(self, location: Location, keys: Iterable[Any] | None) -> None:
        """Walk a part again. `keys` are those of a container's items that may be new, or None if they are not known."""
        place: Any = self.places.get(id(location.path[0][0] if location.path else location.value))
        holders = [*(holder for holder, _ in location.path[1:]), location.value]
        for (_, name), holder in zip(location.path, holders, strict=False):
            place = self.places.get(key := key_of(holder)) or (place, name, key)
        if place is not None:
            if keys is None:
                self._lengths.pop(id(location.value), None)
            items = (item_of(location.value, key) for key in keys or ())
            more = [(item, (place, "", id(item))) for item in items if can_be_a_part(item)]
            self._walk([(location.value, place), *more], budget=_SECOND_LOOK)
            if len(self.keys) >= 2 * self._size + 1024:
                self.changed[None] = True

    def lacks(self, value: Any) -> bool:
        """Say, quickly, that a plain tensor, container or helper is not on record."""
        if id(value) in self.keys:
            return False
        if type(value) is Tensor:
            return memory_of(value) not in self.keys and not self.arrays
        return type(value) in ATOMS or sort_of(type(value)) in _LOOSE

    def locate(self, target: Target) -> Location | None:
        """Return the way to a target, if it is a part. What a known part leads to is one too, even if it is new."""
        value, trail = target.value, target.trail
        for length in range(len(trail), -1, -1):
            start = trail[length][0] if length < len(trail) else value
            if (place := self.places.get(id(start))) is None and (sort := sort_of(type(start))) is Sort.MEMORY:
                place = self.places.get(key_of(start)) or (self._array_under(start) if self.arrays else None)
            if place is not None and (found := self._follow(place)) is not None:
                rest = trail[length:]
                return Location([*found.path, *rest], value if rest else found.value)
            if place is None and sort <= Sort.FUNCTION:
                break
        return None

    def _array_under(self, value: Any) -> Place | None:
        """`torch.from_numpy` gives a tensor that keeps no visible reference to its array."""
        address = (watched.memory_of(value) or (0, 0))[1] if watched.is_tensor(value) else 0
        return next((place for place, span in list(self.arrays.values()) if address in span), None)

    def _follow(self, place: Any) -> Location | None:
        steps = []
        while place is not None:
            steps.append(place)
            place = place[0]
        path: Path = []
        holder = UNKNOWN
        for above, name, key in reversed(steps):
            if reference := self.modules.get(key) or self.classes.get(key):
                found = [reference()]
            elif above is None:
                found = [self.root()]
            elif name:
                found = [attribute_of(holder, name) if name != "__self__" else getattr(holder, name, None)]
            else:
                found = items_of(holder) if sort_of(type(holder)) is Sort.CONTAINER else []
            ids = list(map(id, found))
            item = found[ids.index(key)] if key in ids else next((each for each in found if key_of(each) == key), None)
            if item is None:
                if self.places.get(steps[0][2]) is steps[0] and steps[0][2] not in self.modules:
                    self.places.pop(steps[0][2], None)
                    self.keys.discard(steps[0][2])
                return None
            path += [(holder, name)] if above is not None else ()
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

    def _walk(self, pending: list[tuple[Any, Place]], budget: float = float("inf"), *, is_whole: bool = False) -> None:
        """Record `pending` and all that is new below them. Known helpers are entered too, `budget` of them at most."""
        places, modules, known = self.places, self.modules, histories.by_id
        seen, found, sorts = {id(value) for value, _ in pending}, dict[int, Place](), dict[type, Sort]()
        is_whole, code, count = is_whole or self.is_complete, (len(self.classes), len(self.functions)), len(modules)

        def sort_by_class(kind: type) -> Sort:
            sort = sorts[kind] = sort_of(kind)
            if Sort.MODULE <= sort <= Sort.CONTAINER and kind.__module__ != "builtins":
                pending.extend(self._add_class(kind))
            return sort

        for value, place in pending:
            found[key := place[2]] = place
            if key in known:
                self.harmless |= getattr(known.get(key), "harmless", set())
            if (sort := sorts.get(kind := type(value)) or sort_by_class(kind)) is _MODULE:
                held = self._add_module(value, place, found, is_whole)
            elif sort is Sort.MEMORY:
                self._add_memory(value, place, found)
                continue
            else:
                held = self._add_other(value, sort, place, found, is_whole)
            for name, item in held:
                item_sort = sorts.get(item_kind := type(item)) or sort_by_class(item_kind)
                if not item_sort or (item_key := id(item)) in seen:
                    continue
                if item_sort is _MODULE:
                    if item_key in modules and modules[item_key]() is item:
                        continue
                elif name in self.harmless or _is_constant(item) or (item_key in places and (budget := budget - 1) < 0):
                    continue
                # The libraries' own tables hold names and numbers, and would use up every second look.
                elif (
                    sort is _MODULE
                    and item_sort in _LOOSE
                    and any(is_third_party(each.__module__) for each in (kind, item_kind))
                ):
                    self._loose[item_key] = place, name, item_key
                seen.add(item_key)
                pending.append((item, (place, name, item_key)))
        places.update(found)
        self.keys.update(found)
        if len(modules) > count:
            with _lock:
                keys, own = list(modules)[count:], (self.changed,)
                others = {key: _changes_by_module[key] + own for key in keys if key in _changes_by_module}
                _changes_by_module.update(dict.fromkeys(keys, own) | others)
        if code != (len(self.classes), len(self.functions)):
            self.derived = {}

    def _add_module(self, module: Any, place: Place, found: dict[int, Place], is_whole: bool) -> list[tuple[str, Any]]:
        state, key = module.__dict__, place[2]
        if key not in self.modules or self.modules[key]() is not module:
            self.places[key], self.modules[key] = place, ref(module, self._on_death)
        if is_whole:
            self._add_weights(state, place, found)
        state, held = state.copy(), []
        for name in state.keys() - _BOOKKEEPING:
            if type(value := state[name]) not in ATOMS:
                held.append((name, value))
        if state.get(names.BUFFERS):
            self._with_buffers.add(key)
        if children := state.get(names.CHILDREN):
            held += children.copy().items()
        for name in _HOOKS:
            if state.get(name):
                for hook in list(state[name].values()):  # what they hold is their owner's
                    self._add_function(hook)
        return held

    def _add_weights(self, state: dict[str, Any], place: Place, found: dict[int, Place]) -> None:
        found[id(state)] = place, "__dict__", id(state)
        for table in _DICTS:
            if held := state.get(table):  # one that is empty is found by its name, in the store that fills it
                found[id(held)] = place, table, id(held)
                for name, tensor in list(held.items()) if table in _WEIGHTS else ():
                    if tensor is not None:
                        found[id(tensor)], key = (place, name, id(tensor)), memory_of(tensor)
                        found[key] = place, name, key
                        self._memory_keys.update((id(tensor), key))

    def _add_memory(self, value: Any, place: Place, found: dict[int, Place]) -> None:
        """A tensor is known by its id as well, which lasts when its `data` is replaced."""
        found[id(value)], key = place, key_of(value)
        found[key] = place[0], place[1], key
        self._memory_keys.update((id(value), key))
        if place[1] and not issubclass(type(value), Parameter):
            self.memory[id(value)] = place
            if is_array(value) and value.flags.forc:
                self.arrays[id(value)] = place, range(start := value.ctypes.data, start + value.nbytes)

    def _add_other(self, value: Any, sort: Sort, place: Place, found: dict[int, Place], is_whole: bool) -> Any:
        held = attributes_in(value)
        if sort is Sort.FUNCTION:
            self._add_function(value)
            del found[place[2]]  # many models may hold one function
        elif sort is Sort.HELPER and (state := own_attributes(value)):
            found[id(state)] = place, "__dict__", id(state)
        if sort is not Sort.CONTAINER or not (length := length_of(value)):
            return held
        if length <= _LARGE:
            items = items_of(value)
        elif not is_whole:
            self._put_off.append(place)
            items = items_of(value, 8)  # for their classes
        else:
            before, self._lengths[id(value)] = self._lengths.get(id(value), 0), length
            items = items_of(value, max(length - before, 0) + 8 if before else None)
        return held if ATOMS.issuperset(map(type, items)) else [*held, *(("", item) for item in items)]

    def _add_function(self, function: Any) -> None:
        function = getattr(function, "__func__", function) if sort_of(type(function)) is Sort.FUNCTION else function
        if type(function).__weakrefoffset__ and id(function) not in self.functions:
            self.functions[id(function)] = ref(function)

    def _add_class(self, kind: type) -> list[tuple[Any, Place]]:
        """Return the classes whose attributes are to be walked. A library's have only settings."""
        if (reference := ref(kind)) in self.own_classes:
            return []
        self.own_classes.add(reference)
        new = [base for base in kind.__mro__ if id(base) not in self.classes]
        for base in new:
            key = id(base)
            self.classes[key], self.places[key] = ref(base), (None, "", key)
            self.keys.add(key)
        found = [
            (base, self.places[id(base)]) for base in new if is_third_party(base.__module__) and attributes_in(base)
        ]
        self._loose |= {place[2]: place for _, place in found}
        return found

    def tensors(self) -> list[tuple[str, Any]]:
        """Return the buffers, and the other tensors and arrays that are attributes."""
        buffers = (own_attributes(self.modules[key]()).get(names.BUFFERS) for key in list(self._with_buffers))
        found = [item for table in buffers if table for item in list(table.items()) if item[1] is not None]
        return found + [(place[1], value) for value, place in self._fetch(list(self.memory.values()))]

    def living(self) -> list[Any]:
        """Return the modules and helpers."""
        found = (self._follow(place) for place in list(self.places.values()))
        return [each.value for each in found if each and sort_of(type(each.value)) in (Sort.MODULE, Sort.HELPER)]

    def everything(self) -> Set[int]:
        """Return what a call holds when it may write anywhere. Classes and weights would keep out replicas too."""
        self.complete()
        return self.keys - self.classes.keys() - self._memory_keys


def _is_constant(value: Any) -> bool:
    return type(value) is tuple and ATOMS.issuperset(map(type, value))


def parts_of(history: History) -> Parts:
    parts: Parts | None = history.parts
    if parts is None or parts.changed:
        with history.walking:
            if (parts := history.parts) is None or (parts.changed and not parts.catch_up()):
                if parts is not None:
                    parts.changed[None] = True
                parts = history.parts = Parts(history, history.target)
    return parts


def notice_change(module: object) -> None:
    for changed in _changes_by_module.get(id(module), ()):
        changed[id(module)] = True


def is_a_part(module: object) -> bool:
    return id(module) in _changes_by_module


def forget_parts(keys: Set[object]) -> None:
    """Have the objects that reach any of `keys` walked afresh."""
    for history in list(histories.by_id.values()):
        if (parts := history.parts) is not None and not parts.keys.isdisjoint(keys):
            parts.changed[None] = True
