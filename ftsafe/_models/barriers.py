"""The `sys.monitoring` callbacks that stop a call just before it changes something, and find out what that is.

A module's `__setattr__` shows its real operand, as a call does (see `call_sites`). The targets of the other stores are
resolved from the frame. `judge` then decides whether the change needs a turn.
"""

from time import perf_counter
from types import CodeType, FrameType, MethodType
from typing import Any

from torch.nn import Module

from ftsafe._code.expressions import ANYTHING, Action, Site, constant
from ftsafe._code.held import mutex_behind
from ftsafe._code.resolver import UNKNOWN, Target, targets, value_of
from ftsafe._models import mutexes, watching
from ftsafe._models.budget import QUICK_SECONDS, charge, charge_for, watched_call
from ftsafe._models.call_sites import on_call
from ftsafe._models.calls import Call, depends_on_barriers, frames_of_the_call, running_calls
from ftsafe._models.contents import ATOMS, Sort, can_be_a_part, sort_of
from ftsafe._models.exemptions import end_addition, is_adding
from ftsafe._models.history import histories
from ftsafe._models.judge import Change, judge, write_anywhere
from ftsafe._models.parts import parts_of
from ftsafe._models.record import is_a_part, notice_change
from ftsafe._models.scan import possible_writes
from ftsafe._models.watching import codes, count_idle_event
from ftsafe._process.monitoring import DISABLE, frame_of
from ftsafe._torch.eager import never_compiled


@never_compiled
def _on_start(code: CodeType, offset: int) -> object:
    if (known := codes.get(id(code))) is None or not known.is_ready:
        frame = frame_of(code)
        if running_calls():
            is_watched = watching.may_be_watched(code, watching.home_of(frame.f_globals))
        else:
            is_watched = not watching.pass_over(code, frame.f_globals)
        if not (is_watched or watching.matters_outside_calls(code)):
            return DISABLE
        known = watching.watch_code(code, frame.f_globals)
    if known.is_setter:
        if watched_call() is not None:
            _before_setter(frame_of(code))
        return None
    if known.is_compiled or not known.is_understood:
        for call in running_calls():
            if known.is_compiled:
                _before_compiled_code(call, frame_of(code))
            else:
                write_anywhere(call, frame_of(code), "has code that cannot be read")
        return None
    return DISABLE


def _before_setter(frame: FrameType) -> None:
    variables, code = frame.f_locals, frame.f_code
    owner, name, *value = (variables[each] for each in code.co_varnames[: min(code.co_argcount, 3)])
    if is_a_part(owner) or _constructor_of(frame) is not owner:
        change = Change(frame, None, constant(name), constant(value[0]) if value else ANYTHING, is_attribute=True)
        judge(running_calls(), change, [Target(owner)])


def _constructor_of(frame: FrameType) -> object:
    """Return the object whose `__init__` has called a setter."""
    while (caller := frame.f_back) is not None and frame.f_code.co_name != "__init__":
        if not caller.f_code.co_name.endswith(("setattr__", "__init__")) and caller.f_globals is not frame.f_globals:
            return None
        frame = caller
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


@never_compiled
def _on_return(code: CodeType, offset: int, result: object) -> None:
    """A module has been given an attribute, a layer, a hook or new weights, by a call or from outside."""
    variables = frame_of(code).f_locals
    if not is_a_part(module := variables.get(code.co_varnames[0])):
        return
    value: Any = variables.get("value", module)
    kind = type(value)
    if kind not in ATOMS and not (kind is MethodType and is_a_part(value.__self__)):
        notice_change(module)


def _before_compiled_code(call: Call, frame: FrameType) -> None:
    """No store can be seen in there, so the code of the module that it belongs to decides."""
    call.signature.is_compiled = True
    target, entry = call.parts.root(), call.signature.entry
    for inner in frames_of_the_call(frame):
        if "self" in inner.f_code.co_varnames[:1] and id(module := inner.f_locals.get("self")) in call.parts.modules:
            name = inner.f_code.co_name
            target, entry = module, name if not hasattr(Module, name) and hasattr(type(module), name) else "forward"
            break
    if (key := (id(target), entry)) not in (looks := call.take_notes().looks):
        looks.add(key)
        parts = parts_of(histories[target])
        for reason in possible_writes(target, parts, entry, call.named_options(), with_rare=True):
            call.write(reason, parts.everything(), is_known=True)


@never_compiled
def _on_instruction(code: CodeType, offset: int) -> object:
    if (known := codes.get(id(code))) is None:
        return DISABLE
    site, addition = known.instructions.get(offset), known.after_additions.get(offset)
    if site is None and addition is None:
        return DISABLE
    if addition is not None:
        end_addition(addition)
    if (call := watched_call()) is None:
        count_idle_event(known, depends_on_barriers)
    elif site is not None:
        if (name := known.variables.get(offset)) and call.clears(frame_of(code).f_locals.get(name)):
            charge_for(call, QUICK_SECONDS)
            return None
        began = perf_counter()
        _before_instruction(call, site, frame_of(code))
        charge(call, began)
    return None


def _before_instruction(call: Call, site: Site, frame: FrameType) -> None:
    if site.action is Action.ENTER:
        if (mutex := mutex_behind(value_of(site.target, frame))) is not None:
            mutexes.note_taking(call.mutexes, mutex, site.target.last_name, frame.f_code)
    elif site.action is Action.UNWIND:
        if call.mutexes and site.target.operands:
            mutexes.leave(call.mutexes, name=site.target.operands[0].last_name)
    elif not (call.notes and call.notes.additions and is_adding(call, site)):
        store = site.update or site
        found = [
            each for each in targets(store.target, frame) if each.value is UNKNOWN or type(each.value) not in ATOMS
        ]
        if site.action is Action.OPERATE:
            found = [each for each in found if not each.is_exact or _works_in_place(each.value)]
        if found:
            is_attribute = store.action is Action.STORE_ATTRIBUTE
            judge(running_calls(), Change(frame, site, store.key, store.value, is_attribute), found, store.target)


def _works_in_place(value: Any) -> bool:
    """A class's own `__iadd__` is watched itself."""
    kind = type(value)
    if sort_of(kind) is Sort.MEMORY:
        return True
    methods = [
        method for name in ("__iadd__", "__ior__", "__imul__", "__isub__") if (method := getattr(kind, name, None))
    ]
    return can_be_a_part(value) and not all(map(watching.watch_callee, methods))


CALLBACKS: dict[str, Any] = {
    "PY_START": _on_start,
    "PY_RETURN": _on_return,
    "INSTRUCTION": _on_instruction,
    "CALL": on_call,
}
