"""Stores that need no turn because of how the rest of the object's code uses what they change.

A statistic is a number that calls add to and never otherwise read. Guarded state is touched only under a lock of the
program's own. Both are decided from all the third-party code that the object's calls can reach by name, so a name that
is used for two things errs toward a turn.
"""

from _thread import get_ident
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch.nn import Module

from ftsafe._code.bytecode import read
from ftsafe._code.expressions import Action, Site
from ftsafe._code.reach import name_of_block
from ftsafe._code.resolver import UNKNOWN, own_attributes, value_of
from ftsafe._libraries import home_of_class, is_from_a_library, is_third_party
from ftsafe._models import mutexes, watching
from ftsafe._models.calls import Call, frames_of_the_call, has_an_endless_call, running_calls
from ftsafe._models.contents import Sort, is_data, items_of, key_of, sort_of
from ftsafe._models.parts import Path
from ftsafe._models.readers import Readers, functions_of, search_of
from ftsafe._models.record import TABLES
from ftsafe._patching.redirect import unredirected
from ftsafe._patching.side_table import SideTable
from ftsafe._sync import request
from ftsafe._sync.lock import Claim
from ftsafe._sync.modes import writing
from ftsafe._sync.object_locks import objects
from ftsafe._torch.watched import is_list_of_layers

_LISTS_LAYERS = {"modules", "children", "parameters", "buffers", "state_dict"}
_NO_READERS = Readers(read={"parameters", "buffers"})  # torch lists those
_library_names = SideTable(set[str])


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
    uses = _uses(call, frame, locks, _names_on(steps))
    escaped = uses.kept | uses.viewed if sort_of(type(changed)) is Sort.MEMORY else uses.kept
    if has_an_endless_call():  # as a batcher's loop is, which takes the list away under the lock and reads it outside
        escaped = set()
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


def _is_unread(holder: Any, name: str, uses: Readers) -> bool:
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
        functions = (each for member in members for each in functions_of(member))
        found = _library_names.setdefault(
            kind, {name for each in functions for name in _names_in(unredirected(each).__code__)}
        )
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for value in code.co_consts:  # a string may be for `getattr`
        yield from _names_in(value) if isinstance(value, CodeType) else [value] * (type(value) is str)


def _names_on(steps: Path, last: int = 0) -> set[str]:
    """Return the attributes on the way, or the `last` few, but for those that count as read whatever the code does."""
    named = [step for step in steps if step[1]][-last:]
    return {name for holder, name in named if _is_unread(holder, name, Readers())}


def _uses(call: Call, frame: FrameType, locks: frozenset[str], wanted: set[str] | None = None) -> Readers:
    """If all that is `wanted` is read, the answer may show no more than that."""
    derived, entries = call.parts.derived, frozenset(each.entry for each in list(call.history.signatures.values()))
    given = [
        each for value in (*(call.arguments or ()), *(call.options or {}).values()) for each in _callables_in(value)
    ]
    key = _uses, id(frame.f_code), locks, entries, *(id(each.__code__) for each in given)
    if (found := derived.get(key)) is None or not (
        found.is_complete or (wanted is not None and found.has_read(wanted))
    ):
        search = search_of(call.parts, entries, locks)
        for function in given:
            search.add_value(function)
        search.pending += _callers(frame, locks)
        found = derived[key] = search.run(wanted)
    uses: Readers = found
    return uses


def is_never_read(call: Call, frame: FrameType, steps: Path) -> bool:
    """Say whether no call reads what `steps` lead to, other than to add to it."""
    return bool(only_name_of(call, steps, _uses(call, frame, frozenset(), _names_on(steps, last=1))))


def only_name_of(call: Call, steps: Path, readers: Readers = _NO_READERS) -> str:
    """Return the attribute that `steps` lead to, unless `readers`, a library or another name could get at it."""
    named = next((step for step in reversed(steps) if step[1]), None)
    is_aliased = not steps[-1][1] and id(steps[-1][0]) in call.parts.aliased
    return named[1] if named is not None and not is_aliased and _is_unread(*named, readers) else ""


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
