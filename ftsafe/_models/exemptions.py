"""Stores that need no turn because of how the rest of the object's code uses what they change.

A statistic is a number that calls add to and never otherwise read. Guarded state is touched only under a lock of the
program's own. Both are decided from all the third-party code that the object's calls can reach by name, so a name that
is used for two things errs toward a turn.
"""

from _thread import get_ident
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch.nn import Module

from ftsafe._code.bytecode import read
from ftsafe._code.expressions import Action, Form, Site
from ftsafe._code.reach import changes_at, enclosed_by, name_of_block
from ftsafe._code.resolver import UNKNOWN, own_attributes, value_of
from ftsafe._libraries import home_of_class, is_from_a_library, is_third_party
from ftsafe._models import mutexes, watching
from ftsafe._models.calls import Call, frames_of_the_call, running_calls
from ftsafe._models.contents import Sort, is_data, items_of, key_of, sort_of
from ftsafe._models.parts import Parts, Path
from ftsafe._models.record import TABLES
from ftsafe._patching.redirect import unredirected
from ftsafe._patching.side_table import SideTable
from ftsafe._sync import request
from ftsafe._sync.lock import Claim
from ftsafe._sync.modes import writing
from ftsafe._sync.object_locks import objects
from ftsafe._torch.watched import is_list_of_layers

_LISTS_LAYERS = {"modules", "children", "parameters", "buffers", "state_dict"}
_library_names = SideTable(set[str])


@dataclass
class _Uses:
    read: set[str] = field(default_factory=set)
    """The attributes that are read outside the lock, and not only to add to them. "*" stands for a computed name."""
    changed_in_place: set[str] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)
    """Those that are put into a variable or returned, and so may be used after the lock has been left."""
    viewed: set[str] = field(default_factory=set)
    """Those of which an item or a view is."""


def begin_addition(call: Call, frame: FrameType, load: Site, steps: Path) -> bool:
    """If `load` begins to add to a statistic, keep other additions to it out until the store, and say so."""
    store, (owner, name) = load.update, steps[-1]
    if store is None or store.next_offset < 0 or not _is_a_number(value_of(load.target, frame), owner, name):
        return False
    if not is_never_read(call, frame, steps):
        return False
    notes, thread, key = call.take_notes(), get_ident(), (id(owner), name)
    is_held = mutexes.held(call.mutexes) or any(
        each[:2] == (thread, key) for other in running_calls() if other.notes for each in other.notes.additions
    )
    claim = None if is_held else Claim(objects, writing({key}), f"an addition to {name or 'a count'}")
    notes.additions.append((thread, key, store, claim))
    if claim is not None:
        stack = request.blocks.get()
        try:
            claim.acquire()
        finally:
            request.blocks.set(stack)
    return True


def end_addition(store: Site) -> None:
    for block in request.blocks.get():
        if type(block) is Call and (notes := block.notes) and notes.additions:
            for entry in reversed(notes.additions.copy()):
                if entry[0] == get_ident() and entry[2] is store:
                    if entry[3] is not None:
                        entry[3].release()
                    notes.additions.remove(entry)
                    break


def is_adding(call: Call, site: Site) -> bool:
    """Say whether a site is the operator or the store of an addition that has begun."""
    return any(
        thread == get_ident()
        and (site is store or (site.action is Action.OPERATE and site.target is store.value.operands[0]))
        for thread, _, store, _ in call.take_notes().additions.copy()
    )


def is_adding_to(call: Call, owner: object, name: str | None) -> bool:
    additions = call.take_notes().additions
    return bool(additions) and any(each[:2] == (get_ident(), (id(owner), name)) for each in additions.copy())


def _is_a_number(value: Any, owner: Any, name: str) -> bool:
    if value is UNKNOWN and not name and sort_of(type(owner)) is Sort.CONTAINER:  # a new key, or a computed one
        items = items_of(owner, 8)
        return all(type(each) in (int, float) for each in items) and bool(
            items or type(owner) in (Counter, defaultdict)
        )
    return type(value) in (int, float)


def is_guarded(call: Call, frame: FrameType, steps: Path, changed: object) -> bool:
    """Say whether a store is under a mutex, outside which nothing reads it. `changed` is what it changes in place."""
    if not call.mutexes or not (
        locks := frozenset(name for each in mutexes.held(call.mutexes) for name in each.names if name)
    ):
        return False
    uses = _uses(call, frame, locks)
    escaped = uses.kept | uses.viewed if sort_of(type(changed)) is Sort.MEMORY else uses.kept
    # A name says nothing about an object that another name leads to as well.
    aliased = [at for at, (holder, _) in enumerate(steps) if {id(holder), key_of(holder)} & call.parts.aliased]
    first, last = max(aliased, default=0), len(steps) - 1
    return any(
        name and _is_unread(holder, name, uses) and (name not in escaped or (at == last and changed is None))
        for at, (holder, name) in enumerate(steps)
        if at >= first
    )


def is_only_replaced(call: Call, frame: FrameType, name: str) -> bool:
    return name not in _uses(call, frame, frozenset()).changed_in_place


def _is_unread(holder: Any, name: str, uses: _Uses) -> bool:
    kind = holder if isinstance(holder, type) else type(holder)
    if name in uses.read or "*" in uses.read or is_data(holder) or name in _read_by_libraries(kind):
        return False
    if not issubclass(kind, Module):
        return not any(is_from_a_library(home_of_class(base)) for base in kind.__mro__)  # such as a config
    state = own_attributes(holder)
    if not any(name in state.get(table, ()) for table in TABLES):
        return True
    is_listed = any(each.removeprefix("named_") in _LISTS_LAYERS for each in uses.read)
    return is_third_party(home_of_class(kind)) and not is_list_of_layers(holder) and not is_listed


def _read_by_libraries(kind: type) -> set[str]:
    if (found := _library_names.get(kind)) is None:
        members = (
            each
            for base in kind.__mro__
            if is_from_a_library(home_of_class(base))
            for each in vars(base).copy().values()
        )
        functions = (each for member in members for each in _functions_of(member))
        found = _library_names.setdefault(
            kind, {name for each in functions for name in _names_in(unredirected(each).__code__)}
        )
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for value in code.co_consts:  # a string may be for `getattr`
        yield from _names_in(value) if isinstance(value, CodeType) else [value] * (type(value) is str)


def _functions_of(member: Any) -> list[FunctionType]:
    if type(member) is property:
        return [each for part in (member.fget, member.fset) for each in watching.functions_behind(part)]
    return watching.functions_behind(
        getattr(member, "func", member) if type(member).__name__ == "cached_property" else member
    )


def _uses(call: Call, frame: FrameType, locks: frozenset[str]) -> _Uses:
    derived, entries = call.parts.derived, frozenset(each.entry for each in list(call.history.signatures.values()))
    given = [
        each for value in (*(call.arguments or ()), *(call.options or {}).values()) for each in _callables_in(value)
    ]
    key = _uses, id(frame.f_code), locks, entries, *(id(each.__code__) for each in given)
    if (found := derived.get(key)) is None:
        search = _search_of(call.parts, entries, locks)
        for function in given:
            search.add_value(function)
        search.pending += _callers(frame, locks)
        found = derived[key] = search.run()
    uses: _Uses = found
    return uses


def _search_of(parts: Parts, entries: Iterable[str], locks: frozenset[str]) -> "_Search":
    classes = [kind for reference in parts.own_classes.copy() if (kind := reference())]
    search = _Search(locks, {base.__qualname__ for kind in classes for base in kind.__mro__})
    for kind in classes:
        search.add_class(kind)
    for name in (*entries, "forward"):
        search.add_name(name)
    for reference in list(parts.functions.values()):
        search.add_value(reference())
    return search


def names_read(parts: Parts, entries: Iterable[str], locks: frozenset[str]) -> set[str]:
    """Return the attributes that third-party code reads in calls of `entries`, outside `locks`. "*" may be any."""
    return _search_of(parts, entries, locks).run().read


def is_never_read(call: Call, frame: FrameType, steps: Path) -> bool:
    """Say whether no call reads what `steps` lead to, other than to add to it."""
    named = next((step for step in reversed(steps) if step[1]), None)
    is_aliased = not steps[-1][1] and id(steps[-1][0]) in call.parts.aliased
    return named is not None and not is_aliased and _is_unread(*named, _uses(call, frame, frozenset()))


def _callables_in(value: Any) -> list[FunctionType]:
    items = value[:8] if issubclass(type(value), list) else [value]
    return [each for item in items if callable(item) for each in watching.functions_behind(item)]


def _callers(innermost: FrameType, locks: frozenset[str]) -> list[tuple[CodeType, dict[str, Any], dict[str, Any]]]:
    """Return the running functions of the call, but for those that were called under the lock."""
    found: list[tuple[CodeType, dict[str, Any], dict[str, Any]]] = []
    for frame in frames_of_the_call(innermost):
        code = frame.f_code
        if is_third_party(home := frame.f_globals.get("__name__")) and not str(home).startswith(watching.OWN):
            if any(name_of_block(each) in locks for each in read(code).locks_at(frame.f_lasti)):
                found.clear()
            found.append((code, frame.f_globals, {}))
    return found


def _is_a_method(code: CodeType) -> bool:
    return not code.co_qualname.rpartition(".")[0].endswith("<locals>") and "." in code.co_qualname


class _Search:
    """Follows names through third-party code, but not into what runs under one of `locks`."""

    def __init__(self, locks: frozenset[str], classes: set[str]) -> None:
        self._locks, self._classes, self._uses = locks, classes, _Uses()
        self.pending: list[tuple[CodeType, dict[str, Any], dict[str, Any]]] = []
        self._namespaces: dict[int, Any] = {}
        self._names: set[str] = set()

    def run(self) -> _Uses:
        seen = set()
        for code, namespace, enclosed in self.pending:
            if (key := (id(code), *map(id, enclosed.values()))) not in seen:
                seen.add(key)
                self._search(code, namespace, enclosed)
        return self._uses

    def add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if is_third_party(home_of_class(base)) and id(base) not in self._namespaces:
                members = self._namespaces[id(base)] = vars(base).copy()
                for name, member in members.items():
                    is_special = name.endswith("__") and name not in ("__repr__", "__str__", "__getstate__", "__del__")
                    is_called_for_it = is_special or (watching.overrides_a_library(kind, name) and name != "extra_repr")
                    if name in self._names or (is_called_for_it and name != "__init__"):
                        self.add_value(member)

    def add_name(self, name: str) -> None:
        if name not in self._names:
            self._names.add(name)
            for members in list(self._namespaces.values()):
                self.add_value(members.get(name))

    def add_value(self, value: Any) -> None:
        if issubclass(type(value), type):
            self.add_class(value)
            value = value.__dict__.get("__init__")
        elif type(value) is ModuleType and is_third_party(value.__name__) and id(value) not in self._namespaces:
            members = self._namespaces[id(value)] = vars(value).copy()
            for name in self._names & members.keys():
                self.add_value(members[name])
        for function in _functions_of(value):
            home = watching.home_of(function.__globals__)
            if is_third_party(home) and watching.may_be_watched(function.__code__, home):
                self.pending.append((function.__code__, function.__globals__, enclosed_by(function)))
                if function.__code__.co_freevars:  # a wrapper calls what it wraps, perhaps under the lock
                    break

    def _search(self, code: CodeType, namespace: dict[str, Any], enclosed: dict[str, Any]) -> None:
        listing, uses = read(code), self._uses
        uses.read.update("*" * (not listing.is_understood))
        for value in listing.kept:
            (uses.kept if value.form is Form.ATTRIBUTE else uses.viewed).update(path[-1] for path in value.paths)
        self.pending += [(inner, namespace, enclosed) for inner in code.co_consts if isinstance(inner, CodeType)]
        stored_from: dict[str, str] = {}
        for site in listing.sites:
            if site.action is Action.STORE_ATTRIBUTE and site.value.form is Form.LOCAL:
                stored_from[site.value.name] = site.key.name
            elif stored_from and site.action is not Action.LOAD:  # a list that it made, stored and goes on filling
                changed = (
                    site.target.operands[0] if site.action is Action.CALL and site.target.operands else site.target
                )
                uses.changed_in_place.add(stored_from.get(changed.last_name, ""))
            uses.changed_in_place.update(path[-1] for paths, name, _ in changes_at(site) if not name for path in paths)
            if site.action is Action.OPERATE:
                uses.changed_in_place.add(site.target.last_name)
            if not any(name_of_block(each) in self._locks for each in site.locks):
                for name in self._read_at(site, namespace, enclosed):
                    self.add_name(name)
                    if self._may_be_of_a_part(code, site, name):
                        uses.read.add(name)

    def _may_be_of_a_part(self, code: CodeType, site: Site, name: str) -> bool:
        """Nearly every package looks something up by a computed name, and hardly ever on a model."""
        if code.co_qualname.rpartition(".")[0] in self._classes:
            return True
        owner = site.target.operands[0] if site.target.form is Form.ATTRIBUTE else site.target
        is_own_attribute = owner.name == "self" and code.co_varnames[:1] == ("self",)
        return name != "*" and not (is_own_attribute and _is_a_method(code))

    def _read_at(self, site: Site, namespace: dict[str, Any], enclosed: dict[str, Any]) -> Iterator[str]:
        target = site.target
        if site.action is Action.LOAD and target.form is Form.ATTRIBUTE:
            if (site.update or site).next_offset < 0 or self._locks:
                yield "*" if target.name == "__dict__" and target.paths else target.name
        elif site.action is Action.LOAD and target.form in (Form.GLOBAL, Form.LOCAL):
            self.add_value((namespace if target.form is Form.GLOBAL else enclosed).get(target.name))
        elif site.action is Action.CALL and target.form is Form.GLOBAL and site.arguments:
            if target.name in ("getattr", "hasattr") and len(site.arguments) > 1 and site.arguments[1].text:
                yield site.arguments[1].text
            elif target.name in ("getattr", "vars") and site.arguments[0].paths:
                yield "*"
