"""The `sys.monitoring` callbacks that stop a call just before it changes something, and find out what that is.

A call site shows its real callee and first operand. So does a module's `__setattr__`. The targets of the other stores
are resolved from the frame. `judge` then decides whether the change needs a turn.
"""

from _thread import get_ident
from time import perf_counter
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

from torch.nn import Module

from ftsafe._code.expressions import ANYTHING, Action, Form, Site, constant
from ftsafe._code.mutators import changes_its_argument, changes_its_receiver
from ftsafe._code.resolver import UNKNOWN, Target, targets, value_of
from ftsafe._models import mutexes, watching
from ftsafe._models.calls import Call, depends_on_barriers, running_calls
from ftsafe._models.contents import ATOMS, Sort, can_be_a_part, sort_of
from ftsafe._models.effects import Effect, changed_by, effect_of
from ftsafe._models.exemptions import end_addition, is_adding
from ftsafe._models.history import histories
from ftsafe._models.judge import Change, judge, write_anywhere
from ftsafe._models.parts import is_a_part, notice_change, parts_of
from ftsafe._models.scan import possible_writes
from ftsafe._models.watching import Code, codes, count_idle_event
from ftsafe._process.monitoring import DISABLE, frame_of
from ftsafe._sync.request import blocks
from ftsafe._torch.eager import never_compiled

_EVENT_SECONDS, _QUICK_SECONDS, _LONGEST_JUDGEMENT = 3e-7, 1e-6, 1e-5
"""About what an event costs, and one with a look at its operand. A longer one was a wait or a walk, and is not steady."""
_STORES_BY_KEY = ("setattr", "__setattr__", "setitem", "__setitem__")
_METHODS = (FunctionType, MethodType, BuiltinFunctionType, MethodDescriptorType)
_get_blocks = blocks.get


def _watched_call() -> Call | None:
    """Return the innermost call that the running code is inside, if that depends on barriers."""
    for block in _get_blocks():
        if type(block) is Call and block.is_open and not block.is_unwatched:
            return block
    return None


def _charge(call: Call, began: float) -> None:
    _charge_for(call, _EVENT_SECONDS + min(perf_counter() - began, _LONGEST_JUDGEMENT))


def _charge_for(call: Call, seconds: float) -> None:
    call.overhead += seconds
    if call.overhead > call.budget:
        call.go_unwatched()


@never_compiled
def _on_start(code: CodeType, offset: int) -> object:
    if (known := codes.get(id(code))) is None or not known.is_ready:
        frame = frame_of(code)
        is_watched = running_calls() and watching.may_be_watched(code, watching.home_of(frame.f_globals))
        if not (is_watched or watching.matters_outside_calls(code)):
            return DISABLE
        known = watching.watch_code(code, frame.f_globals)
    if known.is_setter:
        if _watched_call() is not None:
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
    if is_a_part(module := variables.get(code.co_varnames[0])) and type(variables.get("value", module)) not in ATOMS:
        notice_change(module)


def _before_compiled_code(call: Call, frame: FrameType) -> None:
    """No store can be seen in there, so the code of the module that it belongs to decides."""
    call.signature.is_compiled = True
    target, entry = call.parts.root(), call.signature.entry
    inner: FrameType | None = frame
    while inner is not None and inner.f_code.co_name not in ("call_locked", "generate_locked"):
        if "self" in inner.f_code.co_varnames[:1] and id(module := inner.f_locals.get("self")) in call.parts.modules:
            name = inner.f_code.co_name
            target, entry = module, name if not hasattr(Module, name) and hasattr(type(module), name) else "forward"
            break
        inner = inner.f_back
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
    if (call := _watched_call()) is None:
        count_idle_event(known, depends_on_barriers)
    elif site is not None:
        if (
            call.has_looked
            and (name := known.variables.get(offset))
            and call.parts.lacks(frame_of(code).f_locals.get(name))
        ):
            _charge_for(call, _QUICK_SECONDS)
            return None
        began = perf_counter()
        _before_instruction(call, site, frame_of(code))
        _charge(call, began)
    return None


def _before_instruction(call: Call, site: Site, frame: FrameType) -> None:
    if site.action is Action.ENTER:
        if (mutex := mutexes.mutex_behind(value_of(site.target, frame))) is not None:
            call.mutexes.append(mutexes.Taken(get_ident(), mutex, site.target.last_name))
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


@never_compiled
def _on_call(code: CodeType, offset: int, callee: Any, first: Any) -> object:
    if (known := codes.get(id(code))) is None or (site := known.calls.get(offset)) is None:
        return DISABLE
    call = _watched_call()
    if site.is_open_ended:
        if call is None:
            count_idle_event(known, depends_on_barriers)
            return None
        function = callee.__func__ if (kind := type(callee)) is MethodType else callee
        if id(kind) in call.parts.classes and id(callee) in call.parts.modules:
            return None  # a layer, which is watched already
        if type(function) is FunctionType and (inner := codes.get(id(function.__code__))) and inner.is_watched:
            _charge_for(call, _EVENT_SECONDS)
            return None
        if callee is known.mutators.get(offset) and call.has_looked and call.parts.lacks(first):
            _charge_for(call, _QUICK_SECONDS)
            return None
    began, is_seen = perf_counter(), False
    if call is not None or watching.is_known(callee):
        is_seen = watching.watch_callee(callee) if call is not None else _runs_watched_code(callee)
    else:  # to follow callees from here would slow code that no call runs
        count_idle_event(known, depends_on_barriers)
        return None
    mutex = None if is_seen else _mutex_of(callee, first)
    effect = _reset_by(callee, first, site) or (None if is_seen or mutex else effect_of(callee, first, site))
    if effect is None:
        if mutex is None and not site.is_open_ended and _is_settled(site, known, is_seen):
            return DISABLE
    elif _is_always_harmless(effect, site, known):
        return DISABLE
    site.is_open_ended = True
    if effect is not None and _changes_only_the_first(effect, callee, first, site):
        known.mutators[offset] = callee
    if call is not None:
        if mutex is not None:
            _note_mutex(call, site, mutex, callee.__name__)
        elif effect is not None:
            _before_effect(effect, site, frame_of(code))
        _charge(call, began)
    return None


def _changes_only_the_first(effect: Effect, callee: Any, first: Any, site: Site) -> bool:
    """Say whether the event alone is enough to judge such a call, so that the frame need not be read."""
    spelt = _receiver_of(site) if effect.is_receiver else next(iter(site.arguments), ANYTHING)
    is_unbound = type(callee) is MethodDescriptorType or not (effect.is_receiver or effect.name.startswith("_"))
    is_plain = spelt.form is Form.LOCAL and watching.has_no_source(spelt)
    return is_unbound and is_plain and type(callee) in _METHODS[2:] and effect.operand is first and not effect.others


def _runs_watched_code(callee: Any) -> bool:
    functions = watching.functions_behind(callee)
    return bool(functions) and (known := codes.get(id(functions[-1].__code__))) is not None and known.is_watched


def _is_always_harmless(effect: Effect, site: Site, known: Code) -> bool:
    if site.target.form not in (Form.ATTRIBUTE, Form.GLOBAL) and not known.is_librarys:
        return False
    if effect.others:  # the libraries pass `**kwargs` on at every turn, and never with `out` in them
        return (
            known.is_librarys
            and effect.operand is UNKNOWN
            and effect.others == ((-1, "out"),)
            and "out" not in site.keywords
        )
    spelt = _receiver_of(site) if effect.is_receiver else next(iter(site.arguments), ANYTHING)
    if effect.is_receiver:
        return bool(spelt.is_fresh)
    # `_foreach_add_` changes what a fresh list holds, and a partial has arguments of its own.
    return bool(spelt.is_fresh) and effect.name == site.target.last_name and not effect.name.startswith("_")


def _is_settled(site: Site, known: Code, is_seen: bool) -> bool:
    """Say whether a site whose callee was harmless can be switched off: the callee must be fixed by a harmless name."""
    callee, name = site.target, site.target.last_name
    if callee.form is Form.ATTRIBUTE:
        owner = callee.operands[0]
        if name in (*mutexes.TAKING, *mutexes.LEAVING):  # a lock is kept somewhere, and not made on the spot
            return owner.form is Form.CALL and known.is_librarys
        may_change = changes_its_receiver(name) or changes_its_argument(name)
        return not may_change or owner.is_fresh or _is_a_package(owner) or (is_seen and known.is_librarys)
    # The libraries keep layers and kernels in variables, and none of those is a mutator's bound method.
    return callee.form is Form.GLOBAL or known.is_librarys or callee.is_fresh


def _is_a_package(owner: Any) -> bool:
    return bool(owner.form is Form.GLOBAL and owner.name in ("torch", "np", "numpy"))


def _receiver_of(site: Site) -> Any:
    return site.target.operands[0] if site.target.form is Form.ATTRIBUTE else ANYTHING


def _reset_by(callee: Any, first: Any, site: Site) -> Effect | None:
    """A constructor's stores are not watched, so one that is run again on an old object is judged here."""
    is_reset = site.target.last_name == "__init__" and _receiver_of(site).paths and not _receiver_of(site).is_fresh
    return Effect("__init__", getattr(callee, "__self__", first)) if is_reset else None


def _mutex_of(callee: Any, first: Any) -> Any:
    if type(callee) in _METHODS and getattr(callee, "__name__", "") in (*mutexes.TAKING, *mutexes.LEAVING):
        return mutexes.mutex_behind(getattr(callee, "__self__", first))
    return None


def _note_mutex(call: Call, site: Site, mutex: Any, method: str) -> None:
    if method in mutexes.LEAVING:
        mutexes.leave(call.mutexes, mutex)
    elif not site.arguments and not site.keywords:
        call.mutexes.append(mutexes.Taken(get_ident(), mutex, _receiver_of(site).last_name))


def _before_effect(effect: Effect, site: Site, frame: FrameType) -> None:
    found, arguments, spelt = changed_by(effect, site, frame) if effect.others else [], site.arguments, ANYTHING
    if (operand := effect.operand) is not UNKNOWN:
        is_many = type(operand) in (list, tuple) and effect.name.startswith("_") and not effect.is_receiver
        found += [
            Target(each)
            for each in (operand if is_many else [operand])
            if can_be_a_part(each) or isinstance(each, type)
        ]
        spelt = _receiver_of(site) if effect.is_receiver else next(iter(arguments), ANYTHING)
    if found:
        key, value = ANYTHING, ANYTHING
        if effect.name in _STORES_BY_KEY and len(arguments) > 1:
            key, value = arguments[-2:]
        elif effect.name in ("delattr", "__delattr__") and arguments:
            key = arguments[-1]
        elif effect.is_receiver and arguments and value_of(spelt, frame) is operand:
            key, value = arguments[0], arguments[-1]
        change = Change(frame, site, key, value, "attr" in effect.name, effect.name)
        judge(running_calls(), change, found, spelt)


CALLBACKS: dict[str, Any] = {
    "PY_START": _on_start,
    "PY_RETURN": _on_return,
    "INSTRUCTION": _on_instruction,
    "CALL": _on_call,
}
