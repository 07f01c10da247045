"""The barrier at a call. `sys.monitoring` gives it the real callee and the real first argument."""

from time import perf_counter
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any, NamedTuple

from torch import Tensor

from ftsafe._code.expressions import ANYTHING, Expression, Form, Site
from ftsafe._code.held import mutex_behind
from ftsafe._code.mutators import changes_its_argument, changes_its_receiver
from ftsafe._code.resolver import UNKNOWN, Target, can_read_variables, value_of
from ftsafe._libraries import is_from_a_library
from ftsafe._models import mutexes, watching
from ftsafe._models.budget import EVENT_SECONDS, QUICK_SECONDS, charge, charge_for, watched_call
from ftsafe._models.calls import Call, depends_on_barriers, running_calls
from ftsafe._models.contents import can_be_a_part
from ftsafe._models.effects import Effect, changed_by, effect_of, variables_of
from ftsafe._models.judge import Change, judge, write_anywhere
from ftsafe._models.watching import Code, codes, count_idle_event
from ftsafe._process.monitoring import DISABLE, frame_of
from ftsafe._torch.eager import never_compiled

_STORES_BY_KEY = ("setattr", "__setattr__", "setitem", "__setitem__")
_METHODS = (FunctionType, MethodType, BuiltinFunctionType, MethodDescriptorType)
_OF_MUTEXES = (*mutexes.TAKING, *mutexes.LEAVING)


class _Shortcut(NamedTuple):
    """How to judge a site at once, as long as it has this callee."""

    callee: Any
    variables: tuple[str, ...] = ()
    """Those that hold what it changes."""
    flag: str = ""
    """One that says whether it does."""
    changes_the_first: bool = False
    may_be_a_view: bool = False
    needs_the_frame: bool = False
    """Unless the call has already found that very operand to be no part."""


@never_compiled
def on_call(code: CodeType, offset: int, callee: Any, first: Any) -> object:
    if (known := codes.get(id(code))) is None or (site := known.calls.get(offset)) is None:
        return DISABLE
    if (call := watched_call()) is None:
        # To follow new callees from here would slow code that no call runs.
        if site.is_open_ended or not watching.is_known(callee):
            count_idle_event(known, depends_on_barriers)
            return None
    elif site.is_open_ended and _is_quickly_cleared(call, known, code, offset, callee, first):
        return None
    if site.target.last_name in mutexes.WAITS and mutexes.is_a_wait(callee):
        site.is_open_ended = True
        for each in running_calls():
            each.before_a_wait(frame_of(code))
        return None
    if site.target.last_name in ("backward", "zero_grad") and is_from_a_library(getattr(callee, "__module__", "")):
        _before_gradients(frame_of(code))
        return None
    began, is_seen = perf_counter(), watching.watch_callee(callee) if call else _runs_watched_code(callee)
    mutex = None if is_seen else _mutex_of(callee, first)
    effect = _reset_by(callee, first, site) or (None if is_seen or mutex else effect_of(callee, first, site))
    if effect is not None:
        if _is_always_harmless(effect, site, known):
            return DISABLE
        if _is_unbound_and_in_c(callee) and offset not in known.shortcuts:
            known.shortcuts[offset] = _shortcut_for(effect, callee, first, site, known, code)
    elif mutex is None:
        if not site.is_open_ended and _is_fixed_by_name(callee, site, known, is_seen):
            return DISABLE
        if _is_unbound_and_in_c(callee):
            known.shortcuts[offset] = _Shortcut(callee)
    site.is_open_ended = True
    if call is not None:
        if mutex is not None:
            _note_mutex(call, site, mutex, callee.__name__ in mutexes.LEAVING, frame_of(code))
        elif effect is not None:
            _before_effect(effect, site, frame_of(code))
        charge(call, began)
    return None


def _is_quickly_cleared(call: Call, known: Code, code: CodeType, offset: int, callee: Any, first: Any) -> bool:
    if (shortcut := known.shortcuts.get(offset)) is not None and shortcut.callee is callee:
        if shortcut.variables:
            variables = frame_of(code).f_locals
            is_off = shortcut.flag and variables.get(shortcut.flag) is False
            is_clear = is_off or all(call.clears(variables.get(name)) for name in shortcut.variables)
        elif shortcut.needs_the_frame:
            is_clear = call.has_cleared(first)
        elif shortcut.changes_the_first:
            is_view = shortcut.may_be_a_view and type(first) is Tensor and id(first) not in call.needs_no_judging
            is_clear = not is_view and call.clears(first)
        else:
            is_clear = True
        seconds = QUICK_SECONDS if shortcut.variables or shortcut.changes_the_first else EVENT_SECONDS
    elif id(callee) in call.parts.modules:  # a layer, whose class is watched already
        return True
    else:
        function = callee.__func__ if type(callee) is MethodType else callee
        inner = codes.get(id(function.__code__)) if type(function) is FunctionType else None
        is_clear, seconds = inner is not None and inner.is_watched and function.__name__ != "__init__", EVENT_SECONDS
    if is_clear:
        charge_for(call, seconds)
    return bool(is_clear)


def _runs_watched_code(callee: Any) -> bool:
    functions = watching.functions_behind(callee)
    return bool(functions) and (known := codes.get(id(functions[-1].__code__))) is not None and known.is_watched


def _is_unbound_and_in_c(callee: Any) -> bool:
    """Such a callee does the same whatever it is given, and keeps nothing alive."""
    if type(callee) is BuiltinFunctionType:
        return issubclass(type(callee.__self__), (NoneType, ModuleType, type))
    return type(callee) is MethodDescriptorType


def _shortcut_for(effect: Effect, callee: Any, first: Any, site: Site, known: Code, code: CodeType) -> _Shortcut | None:
    if not effect.others:
        # An operand that is spelt as an attribute may be a part that is not on record, which only the frame shows.
        is_plain = watching.has_no_source(_operand_of(effect, site))
        if effect.operand is not first or _takes_a_list(effect):
            return None
        return _Shortcut(callee, (), "", True, not is_plain, not (is_plain or known.is_librarys))
    names = variables_of(effect, site)
    if names is None or effect.operand is not UNKNOWN or not can_read_variables(code, site.offset):
        return None
    return _Shortcut(callee, *names)


def _is_always_harmless(effect: Effect, site: Site, known: Code) -> bool:
    if effect.others:  # the libraries pass `**kwargs` on at every turn, and never with `out` in them
        is_out = effect.operand is UNKNOWN and effect.others == ((-1, "out"),)
        return known.is_librarys and is_out and "out" not in site.keywords
    return effect.name == site.target.last_name and _operand_of(effect, site).is_fresh and not _takes_a_list(effect)


def _is_fixed_by_name(callee: Any, site: Site, known: Code, is_seen: bool) -> bool:
    """Say whether a site whose callee was harmless is sure to have only harmless ones."""
    spelt, name = site.target, site.target.last_name
    if spelt.form is not Form.ATTRIBUTE:
        # The libraries keep layers and kernels in variables, and none of those is a mutator's bound method.
        return spelt.form is Form.GLOBAL or spelt.is_fresh or known.is_librarys
    owner = spelt.operands[0]
    if name in _OF_MUTEXES:  # a library's lock is kept somewhere, and not made on the spot
        return owner.form is Form.CALL and known.is_librarys
    if changes_its_receiver(name) or changes_its_argument(name):
        is_of_a_package = owner.form is Form.GLOBAL and owner.name in ("torch", "np", "numpy")
        return owner.is_fresh or is_of_a_package or (is_seen and known.is_librarys)
    # Otherwise the attribute is a variable in effect, as `self.on_result` is.
    is_own_name = type(callee) not in _METHODS or getattr(callee, "__name__", "") == name
    return is_own_name or owner.form is Form.GLOBAL or known.is_librarys


def _takes_a_list(effect: Effect) -> bool:
    """As `_foreach_add_` does."""
    return effect.name.startswith("_") and not effect.is_receiver and not effect.name.endswith("__")


def _receiver_of(site: Site) -> Expression:
    return site.target.operands[0] if site.target.form is Form.ATTRIBUTE else ANYTHING


def _operand_of(effect: Effect, site: Site) -> Expression:
    return _receiver_of(site) if effect.is_receiver else next(iter(site.arguments), ANYTHING)


def _reset_by(callee: Any, first: Any, site: Site) -> Effect | None:
    """A constructor's stores are not watched, so one that is run again on an old object is judged here."""
    if site.target.last_name != "__init__":
        return None
    is_unbound = _receiver_of(site).form is Form.GLOBAL
    effect = Effect("__init__", getattr(callee, "__self__", first), is_receiver=not is_unbound)
    return None if _operand_of(effect, site).is_fresh else effect


def _mutex_of(callee: Any, first: Any) -> Any:
    if type(callee) in _METHODS and getattr(callee, "__name__", "") in _OF_MUTEXES:
        return mutex_behind(getattr(callee, "__self__", first))
    return None


def _note_mutex(call: Call, site: Site, mutex: Any, is_leaving: bool, frame: FrameType) -> None:
    if is_leaving:
        mutexes.leave(call.mutexes, mutex)
        return
    given = dict(zip(("blocking", "timeout"), site.arguments, strict=False)) | site.keywords
    values = {"blocking": True, "timeout": None} | {name: value_of(each, frame) for name, each in given.items()}
    if values["blocking"] is True and len(values) == 2 and type(timeout := values["timeout"]) in (NoneType, int, float):
        seconds = -1 if timeout is None else timeout
        mutexes.note_taking(call.mutexes, mutex, _receiver_of(site).last_name, frame.f_code, seconds)


def _before_gradients(frame: FrameType) -> None:
    """Autograd writes them in C++, so a call that has weights to train takes its whole object."""
    for call in running_calls():
        if call.parts.is_trainable():
            write_anywhere(call, frame, "changes the gradients")


def _before_effect(effect: Effect, site: Site, frame: FrameType) -> None:
    found, arguments, spelt = changed_by(effect, site, frame) if effect.others else [], site.arguments, ANYTHING
    if (operand := effect.operand) is not UNKNOWN:
        is_many = type(operand) in (list, tuple) and _takes_a_list(effect)
        found += [
            Target(each)
            for each in (operand if is_many else [operand])
            if can_be_a_part(each) or isinstance(each, type)
        ]
        spelt = _operand_of(effect, site)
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
