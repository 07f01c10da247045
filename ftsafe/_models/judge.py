"""Whether a change that is about to happen concerns a call's object and, if so, whether it needs a turn."""

from dataclasses import dataclass
from functools import partial
from types import FrameType, FunctionType
from typing import Any

from ftsafe._code.expressions import ANYTHING, Action, Expression, Form, Site
from ftsafe._code.mutators import ACCUMULATING
from ftsafe._code.resolver import (
    UNKNOWN,
    Target,
    attribute_of,
    class_attribute,
    is_plain_key,
    own_attributes,
    targets,
    value_of,
)
from ftsafe._libraries import is_from_a_library
from ftsafe._models import exemptions, facts, watching
from ftsafe._models.calls import Call, has_an_endless_call, running_calls
from ftsafe._models.contents import Sort, attributes_in, can_be_a_part, is_data, items_of, key_of, length_of, sort_of
from ftsafe._models.parts import Location, Path
from ftsafe._models.record import DICTS, LOOSE, TABLES
from ftsafe._models.scan import reason_for
from ftsafe._models.unchanged import Store
from ftsafe._settings import hooks
from ftsafe._torch.names import FORWARD_HOOKS

_FOR_THE_CALLER = (
    *(f"torch.nn.{name}" for name in ("modules.module", "modules.container", "init", "functional", "utils.convert_")),
    *("torch.utils.", "torch.optim.", "torch.overrides"),
)
_MOST_SEARCHED = 512
_MOST_NEW_ITEMS = 64


@dataclass(slots=True)
class Change:
    frame: FrameType
    site: Site | None
    """None in a module's setter."""
    key: Expression
    value: Expression
    is_attribute: bool
    method: str = ""
    """The function in C that makes it, if it is no instruction."""


def judge(calls: list[Call], change: Change, found: list[Target], spelt: Expression = ANYTHING) -> None:
    """Return once each of `calls` may make the change. `spelt` is how the code names the target."""
    for call in calls:
        for target in found if not call.is_unwatched else ():
            if target.is_exact and call.has_cleared(target.value):
                continue
            if target.value is UNKNOWN:
                write_anywhere(call, change.frame, "has a store whose target cannot be told")
            elif target.is_exact and id(target.value) in call.needs_no_judging:
                call.clears(target.value)
            elif target.is_exact or sort_of(type(target.value)) is Sort.MEMORY:
                if location := _locate(call, target, change.frame, spelt):
                    _before_change(call, change, location)
                elif sort_of(type(target.value)) in LOOSE:
                    call.note_temporary(target.value)
            else:
                _before_change_inside(call, change, target)


def write_anywhere(call: Call, frame: FrameType, why: str) -> None:
    if _matters(call, origin := _origin_of(frame), "*"):
        is_known = is_from_a_library(origin.f_globals.get("__name__"))
        if (reason := f"{origin.f_code.co_qualname}() {why}") not in call.take_notes().reasons:
            call.write(reason, call.parts.everything(), is_known=is_known)


def _locate(call: Call, target: Target, frame: FrameType, spelt: Expression) -> Location | None:
    """Look harder, step by step, before saying that a target is no part. Each step is taken once in a call."""
    if location := call.parts.locate(target):
        return location
    looks = call.take_notes().looks
    if "helpers" not in looks:
        looks.add("helpers")
        call.parts.complete()
        call.parts.look_again()
        call.has_looked = running_calls() == [call]
        if location := call.parts.locate(target):
            return location
    if spelt.form in (Form.ATTRIBUTE, Form.ITEM, Form.CALL) and not target.trail:  # a call's event gave only the object
        key, is_gradient = (
            key_of(target.value),
            any("grad" in path for path in spelt.paths) or spelt.last_name == "grad",
        )
        for each in targets(spelt, frame):
            is_the_same = key_of(each.value) == key
            if (is_the_same or (is_gradient and not each.is_exact)) and (location := call.parts.locate(each)):
                return location
            target = each if is_the_same else target
    holders = (target.value, *(holder for holder, _ in target.trail))
    if "layers" not in looks and any(
        sort_of(type(each)) is Sort.MODULE and id(each) not in call.parts.modules for each in holders
    ):
        looks.add("layers")
        if location := call.find_new_layers().locate(target):
            return location
    return _locate_by_source(call, target, frame, spelt) if spelt.paths else None


def _locate_by_source(call: Call, target: Target, frame: FrameType, spelt: Expression) -> Location | None:
    """A variable that was filled from one of the object's containers may hold an item that is new in there."""
    while spelt.form in (Form.ATTRIBUTE, Form.ITEM):
        spelt = spelt.operands[0]
    looks = call.take_notes().looks
    for first, *attributes in (path for path in spelt.paths if len(path) > 1):
        source = value_of(Expression(Form.LOCAL, first), frame)
        trail: tuple[tuple[Any, str], ...] = ()
        for name in attributes if id(source) in call.parts.keys else ():
            trail, source = (*trail, (source, name)), attribute_of(source, name)
            if not can_be_a_part(source):
                break
            is_on_record = sort_of(type(source)) not in LOOSE and id(source) in call.parts.keys
            if not is_on_record and id(source) not in looks and (location := call.parts.locate(Target(source, trail))):
                looks.add(id(source))
                call.parts.walk_below(location, None)
                if location := call.parts.locate(target):
                    return location
    return None


def _before_change_inside(call: Call, change: Change, target: Target) -> None:
    """The operand is something that `target` leads to. If that includes any part, it may be any part."""
    value, trail = target.value, target.trail
    step = trail[-1:] if trail and trail[-1][0] is value else ()
    if location := _locate(call, Target(value, trail[: len(trail) - len(step)]), change.frame, ANYTHING):
        steps = [*location.path, *step]
        names = [name for _, name in steps]
        if call.parts.harmless.isdisjoint(names) and not exemptions.is_guarded(call, change.frame, steps, value):
            name = next(filter(None, names[::-1]), type(value).__name__)
            write_anywhere(call, change.frame, f"has a store whose target cannot be told, by way of {name}")
    elif _may_lead_to_a_part(call, value):
        write_anywhere(call, change.frame, "has a store whose target cannot be told")


def _may_lead_to_a_part(call: Call, start: Any) -> bool:
    pending, seen = [start], {id(start)}
    for value in pending:
        if not can_be_a_part(value):
            continue
        if len(seen) > _MOST_SEARCHED or (not _is_constant(value) and call.parts.locate(Target(value))):
            return True
        if (sort := sort_of(type(value))) is not Sort.MEMORY and not _is_constant(value):
            if sort is Sort.CONTAINER and length_of(value) > _MOST_SEARCHED:
                return True
            held = [*(item for _, item in attributes_in(value)), *(items_of(value) if sort is Sort.CONTAINER else ())]
            pending += (new := [item for item in held if id(item) not in seen and can_be_a_part(item)])
            seen.update(map(id, new))
    return False


def _is_constant(value: object) -> bool:
    """Caches and processors refer to the model's config, and what they give out is never that."""
    return facts.has_base(type(value), facts.configs)


def _before_change(call: Call, change: Change, location: Location) -> None:
    owner, frame, site, notes = location.value, change.frame, change.site, call.take_notes()
    if _goes_through_watched_code(change, owner, key := value_of(change.key, frame)):
        return
    steps, name = _steps_to(location, change, key), key if type(key) is str else None
    if (mark := (key_of(owner), site, name if change.is_attribute else None)) in notes.judged:
        _note_new_parts(call, change, location, key)
        return
    names = [each for _, each in steps]
    if not call.parts.harmless.isdisjoint(names) or exemptions.is_adding_to(call, owner, name):
        return
    origin = _origin_of(frame)
    is_known = is_from_a_library(origin.f_globals.get("__name__"))
    start = max((at for at, (holder, _) in enumerate(steps) if not is_data(holder)), default=0)
    holder, attribute = steps[start][0], steps[start][1] or "*"
    if site is not None:  # whatever it changes is no write in C for the backstop
        call.history.last_write = object()
    if not _matters(call, origin, attribute):
        return
    if site is not None and (site.update or site).next_offset < 0:  # a module's setter announces what is new itself
        _note_new_parts(call, change, location, key)
    if site is None or not (site.update or site.is_deletion):
        store = Store(owner, key, value_of(change.value, frame), change.is_attribute, change.method, is_known)
        if store.changes_nothing(lambda: exemptions.is_only_replaced(call, frame, attribute)):
            if not notes.holds:
                notes.skipped[mark, store.plain_key] = partial(_store_again, call, store)
            return
    if not is_known and site is not None and site.update and exemptions.begin_addition(call, frame, site, steps):
        return
    # To a method that never ends, a turn is for ever. So while one runs, what only outside code reads takes none.
    is_plain_store = not (is_known or (site and site.is_update))
    if is_plain_store and has_an_endless_call() and exemptions.is_never_read(call, frame, steps):
        return
    if exemptions.is_guarded(call, frame, steps, None if change.is_attribute else owner):
        return
    if not is_known:
        is_update = change.method in ACCUMULATING or bool(site and site.is_update and not isinstance(owner, dict))
        notes.stored.setdefault(attribute, is_update or (site is None and _is_update_by(origin)))
    kind = holder if isinstance(holder, type) else type(holder)
    holds = {id(each) for each, _ in steps if not is_data(each)}
    keys = {*holds, id(owner), key_of(owner)}
    if location.path and _is_in_a_table(*location.path[-1]):
        holds = keys
    name = "" if is_known else exemptions.only_name_of(call, steps)
    call.write(reason_for(kind, attribute, origin.f_code.co_qualname), keys, holds, is_known=is_known, name=name)
    notes.judged.add(mark)


def _is_in_a_table(holder: Any, name: str) -> bool:
    """A module's weights and its tables last, unlike the lists and tensors that calls make."""
    state = own_attributes(holder) if sort_of(type(holder)) is Sort.MODULE else {}
    return bool(state) and (name in DICTS or any(name in state.get(table, ()) for table in TABLES))


def _goes_through_watched_code(change: Change, owner: Any, key: Any) -> bool:
    """A setter that is written in Python has barriers of its own, which know the value and what really changes."""
    kind, site = type(owner), change.site
    if site is not None and site.update:
        return False
    if change.is_attribute and type(key) is str and type(found := class_attribute(kind, key)) is property:
        setter = found.fset
        if type(setter) is FunctionType and (
            str(setter.__module__).startswith(watching.OWN) or watching.watch_callee(setter)
        ):
            return True
    if site is None or site.action is Action.OPERATE or change.method not in ("", "setattr", "delattr"):
        return False
    verb = "del" if site.is_deletion or change.method == "delattr" else "set"
    setter = class_attribute(kind, f"__{verb}{'attr' if change.is_attribute else 'item'}__")
    return type(setter) is FunctionType and watching.watch_callee(setter)


def _steps_to(location: Location, change: Change, key: Any) -> Path:
    """Return the way to what changes. An item of an object's `__dict__`, or of a module's table, is its attribute."""
    path, name = location.path, key if type(key) is str else ""
    if path and path[-1][1] in ("__dict__", *TABLES) and name:
        return [*path[:-1], (path[-1][0], name)]
    return [*path, (location.value, name if change.is_attribute else "")]


def _note_new_parts(call: Call, change: Change, location: Location, key: Any) -> None:
    """Have the call walk what it stores on, as it ends."""
    owner, path = location.value, location.path
    if sort_of(type(owner)) is Sort.MEMORY:
        if not (change.is_attribute and path):
            return
        location = Location(path[:-1], path[-1][0])  # its `data` is replaced
    elif path and path[-1][1] in ("__dict__", *TABLES):
        location = Location(path[:-1], path[-1][0])
    touched = call.take_notes().touched
    _, items = touched.setdefault(id(location.value), (location, []))
    # What is added to a large container is found at its end. What is put in the middle has to be named.
    is_item = location.value is owner and not (change.method or change.is_attribute)
    if items is not None and is_item and not (change.site and change.site.is_deletion):
        is_named = is_plain_key(key) and len(items) < _MOST_NEW_ITEMS
        touched[id(owner)] = location, [*items, key] if is_named else None


def _store_again(call: Call, store: Store) -> None:
    """Another call has gone first. What this one stored counts as stored now."""
    if not store.changes_nothing(lambda: True):
        call.hold({key_of(store.owner)}, "it stores again what another call has replaced")
        store.make()


def _matters(call: Call, origin: FrameType, attribute: str) -> bool:
    code = origin.f_code
    if attribute in FORWARD_HOOKS and (origin.f_globals.get("__name__"), code.co_name) in hooks.private:
        return False
    known = facts.known_store(str(origin.f_globals.get("__name__")), code.co_qualname, attribute)
    if known.matters in (facts.always, facts.never):
        return known.matters is facts.always
    return bool(known.matters(value_of(Expression(Form.LOCAL, code.co_varnames[0]), origin), call.options or {}))


def _origin_of(frame: FrameType) -> FrameType:
    """Return the frame that a store is blamed on: not a setter, nor what torch does for its caller."""
    while frame.f_back and (
        frame.f_code.co_name.endswith(("setattr__", "delattr__", "setitem__"))
        or str(frame.f_globals.get("__name__")).startswith((*_FOR_THE_CALLER, *watching.OWN))
        or frame.f_code.co_filename == "<ftsafe route>"
    ):
        frame = frame.f_back
    return frame


def _is_update_by(origin: FrameType) -> bool:
    known = watching.codes.get(id(origin.f_code))
    return bool(known and (site := known.instructions.get(origin.f_lasti)) and site.is_update)
