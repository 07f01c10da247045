"""What a call of a third-party module is likely to write, before any has been watched. It widens the coarse scan."""

from collections.abc import Iterator
from functools import cache
from types import FunctionType

from torch.nn import Module

from ftsafe._code.reach import Store, reach, uses
from ftsafe._code.resolver import UNKNOWN, attribute_of, class_attribute
from ftsafe._libraries import home_of_class, is_third_party
from ftsafe._models import facts
from ftsafe._models.contents import ATOMS, can_be_a_part
from ftsafe._models.history import histories
from ftsafe._models.mutexes import SURE_WAITS
from ftsafe._models.parts import Parts
from ftsafe._models.readers import names_read
from ftsafe._models.scan import possible_writes
from ftsafe._models.watching import OWN, functions_behind

_READ_BY_TORCH = frozenset({*vars(Module()), *dir(Module), "weights", "*"})


def likely_writes(target: object, parts: Parts, entry: str, *, only_if_read: bool = True) -> list[str]:
    return [*likely_stores(target, parts, entry, only_if_read=only_if_read), *_through_other_code(target, parts, entry)]


def likely_stores(target: object, parts: Parts, entry: str, *, only_if_read: bool = True) -> list[str]:
    """Return a reason for each. `only_if_read` leaves out counts, and what is read only under a lock or not at all."""

    @cache
    def read(is_locked: bool) -> set[str]:
        known = getattr(histories.get(target), "signatures", {})
        entries = {entry, *(each.entry for each in list(known.values()))}
        return names_read(parts, entries, locks_in(target, parts, entry) if is_locked else frozenset())

    def matters(store: Store, owner: object) -> bool:
        if not is_third_party(store.module):  # a library's calls have been through the gate from the first
            return False
        held = attribute_of(owner, store.path[0])
        if held is not UNKNOWN and type(held) not in ATOMS and not can_be_a_part(held):  # such as a queue
            return False
        if only_if_read and not store.is_in_place and len(store.path) == 1 and store.path[0] not in _READ_BY_TORCH:
            return not read(store.is_locked).isdisjoint(("*", *store.path))
        return True

    return list(possible_writes(target, parts, entry, {}, with_rare=True, matters=matters))


def _through_other_code(target: object, parts: Parts, entry: str) -> Iterator[str]:
    name, found = f"{type(target).__name__}.{entry}()", reach(type(target), entry)
    if all(is_third_party(each.__globals__.get("__name__")) for each in _definition(target, entry)):
        if found.is_passed_on:
            yield f"{name} gives the model to other code"
        yield from (f"{name} calls {path[-1]}()" for path, _ in found.calls if path and facts.is_a_change(path[-1]))
    for function in (each for held in list(parts.functions.values()) for each in functions_behind(held())):
        code = function.__code__
        given = [each for each in code.co_varnames[: code.co_argcount] if each != "self"][:1]
        if given and not str(function.__module__).startswith(OWN) and uses(code, given[0]).stores:
            yield f"{code.co_qualname}() stores on what it is given"


def _definition(target: object, entry: str) -> list[FunctionType]:
    return functions_behind(class_attribute(type(target), entry))[-1:]


def locks_in(target: object, parts: Parts, entry: str) -> frozenset[str]:
    """Return the names of what may be the program's own locks."""
    kinds = (kind for each in parts.own_classes.copy() if (kind := each()) and is_third_party(home_of_class(kind)))
    return reach(type(target), entry).locks.union(*(reach(kind, "forward").locks for kind in kinds))


def may_wait(target: object, entry: str) -> bool:
    """Say whether third-party code of the call names a way to wait for another thread."""
    is_the_programs = all(is_third_party(each.__globals__.get("__name__")) for each in _definition(target, entry))
    return is_the_programs and any(
        not SURE_WAITS.isdisjoint(code.co_names) for code in reach(type(target), entry).codes
    )
