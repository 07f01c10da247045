"""Which attributes the third-party code of an object's calls reads, found by following names."""

import dis
from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ftsafe._code.bytecode import read
from ftsafe._code.expressions import Action, Form, Site
from ftsafe._code.reach import changes_at, enclosed_by, name_of_block, reach
from ftsafe._libraries import home_of_class, is_third_party
from ftsafe._models import watching
from ftsafe._models.parts import Parts


@dataclass
class Readers:
    read: set[str] = field(default_factory=set)
    """The attributes that are read outside the lock, and not only to add to them. "*" stands for a computed name."""
    changed_in_place: set[str] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)
    """Those that are put into a variable or returned, and so may be used after the lock has been left."""
    viewed: set[str] = field(default_factory=set)
    """Those of which an item or a view is."""
    is_complete: bool = True

    def has_read(self, names: Set[str]) -> bool:
        return "*" in self.read or names <= self.read


def functions_of(member: Any) -> list[FunctionType]:
    if type(member) is property:
        return [each for part in (member.fget, member.fset) for each in watching.functions_behind(part)]
    return watching.functions_behind(
        getattr(member, "func", member) if type(member).__name__ == "cached_property" else member
    )


def _is_a_method(code: CodeType) -> bool:
    return not code.co_qualname.rpartition(".")[0].endswith("<locals>") and "." in code.co_qualname


class Search:
    """Follows names through third-party code, but not into what runs under one of `locks`."""

    def __init__(self, locks: frozenset[str], classes: set[str]) -> None:
        self._locks, self._classes, self._uses = locks, classes, Readers()
        self.pending: list[tuple[CodeType, dict[str, Any], dict[str, Any]]] = []
        self._namespaces: dict[int, Any] = {}
        self._names: set[str] = set()

    def run(self, wanted: Set[str] | None = None) -> Readers:
        """Stop once all that is `wanted` has turned out to be read. A whole package takes seconds to search."""
        seen = set()
        for code, namespace, enclosed in self.pending:
            if wanted is not None and self._uses.has_read(wanted):
                self._uses.is_complete = False
                break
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
        for function in functions_of(value):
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
        for step in dis.get_instructions(code) if any(type(each) is CodeType for each in code.co_consts) else ():
            if type(inner := step.argval) is CodeType:
                # As in `with self.ready: self.ready.wait_for(lambda: self.pending)`.
                is_locked = any(name_of_block(each) in self._locks for each in listing.locks_at(step.offset))
                if not (is_locked and inner.co_name == "<lambda>"):
                    self.pending.append((inner, namespace, enclosed))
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


def search_of(parts: Parts, entries: Iterable[str], locks: frozenset[str]) -> Search:
    classes = [kind for reference in parts.own_classes.copy() if (kind := reference())]
    search = Search(locks, {base.__qualname__ for kind in classes for base in kind.__mro__})
    for kind in classes:
        search.add_class(kind)
    for name in (*entries, "forward"):
        search.add_name(name)
    for reference in list(parts.functions.values()):
        search.add_value(reference())
    return search


def names_read(parts: Parts, entries: Collection[str], locks: frozenset[str]) -> set[str]:
    """Return the attributes that third-party code reads in calls of `entries`, outside `locks`. "*" may be any."""
    search, kind = search_of(parts, entries, locks), type(parts.root())
    reached = [reach(kind, entry) for entry in entries]
    calls_itself = any(each.is_passed_on or any(not path for path, _ in each.calls) for each in reached)
    is_nested = sum(type(each()) is kind for each in list(parts.modules.values())) > 1
    if not (calls_itself or is_nested or "forward" in entries or any(("forward",) in each.loads for each in reached)):
        own = {id(each.__code__) for each in functions_of(vars(kind).get("forward"))}
        search.pending = [each for each in search.pending if id(each[0]) not in own]
    return search.run().read
