"""Swapped globals, torch's process-wide settings, and the environment.

The libraries write many globals that are only caches, or that a lock of their own guards. So a library's write counts
only where the user asked for just that, or where the audit's records name a shim for it and that shim is off.
A global of any other module counts once a request puts back what it found there, which no cache does.
"""

import os
import sys
from functools import partial
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any
from weakref import ref

from ftsafe._code.expressions import Form
from ftsafe._code.resolver import UNKNOWN, attribute_of, class_attribute, own_attributes, value_of
from ftsafe._libraries import LIBRARIES
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._settings import flows
from ftsafe._torch import watched
from ftsafe._torch.watched import DTYPE_SETTING
from ftsafe.diagnose.detector import clocks, history, remedies
from ftsafe.diagnose.detector.events import Handler, Plan, add_start, at_start, planner
from ftsafe.diagnose.detector.history import Change
from ftsafe.diagnose.detector.objects import SETTINGS, changed, is_watched, kind_of
from ftsafe.diagnose.detector.origins import PROGRAM, Origin, Route, module_of, origin_of, outward
from ftsafe.diagnose.detector.sites import Site, calls_that_may_name

_ENVIRONMENT = ModuleType("the environment")
_FACTORIES = {"empty", "zeros", "ones", "rand", "randn", "eye", "linspace"}
_SETTER_DEPTH = 3
"""A library's setter, or its block, is no more than this many frames deep."""


def _write(frame: FrameType, owner: object, name: str, change: Change, new: Any, old: Any, depth: int) -> bool:
    """Record the write if it counts. `depth` is how many frames of a library may lie between it and the user."""
    route = Route(frame)
    if route.passes_ftsafe:
        return False
    if shim := route.shim():
        change = change._replace(remedy=remedies.for_shim(shim))
    elif len(route.through_libraries) > depth or any(
        watched.is_internal(module_of(each)) for each in route.through_libraries[-1:]
    ):
        return False
    history.write(frame, owner, name, change._replace(through=route.function()), new, old)
    return True


@at_start("os", "_Environ.__getitem__")
def _reading_a_variable(frame: FrameType) -> None:
    is_default = frame.f_back is not None and frame.f_back.f_code.co_name == "setdefault"
    if not is_default and (name := _variable_in(frame)) and history.is_new_read(_ENVIRONMENT, name):
        history.read(frame, [(_ENVIRONMENT, name)])


@at_start("os", "_Environ.__setitem__", "_Environ.__delitem__")
def _writing_a_variable(frame: FrameType) -> None:
    if name := _variable_in(frame):
        _write_variable(frame, name)


@at_start("os", "_Environ.clear")  # before Python 3.15 it deletes them one by one
def _clearing_the_environment(frame: FrameType) -> None:
    if frame.f_locals["self"] is os.environ:
        for key in list(vars(os.environ)["_data"]):
            _write_variable(frame, os.environ.decodekey(key))


def _write_variable(frame: FrameType, name: str) -> None:
    # Packages leave notes there for processes that they may never start, so theirs count only if someone reads them.
    is_users = next((origin for origin in map(origin_of, outward(frame)) if origin in PROGRAM), "") != "package"
    change = Change("environment", f"os.environ[{name!r}]", "", remedies.ENVIRONMENT, meets_writes=is_users)
    callers = (each.f_code.co_name for each in outward(frame) if each.f_code.co_name != "__setitem__")
    change = change._replace(fills_a_gap=next(callers, "") == "setdefault")
    old = vars(os.environ)["_data"].get(os.environ.encodekey(name))
    _write(frame, _ENVIRONMENT, name, change, frame.f_locals.get("value"), old and os.environ.decodevalue(old), 0)


def _variable_in(frame: FrameType) -> str:
    values = frame.f_locals
    return key if values["self"] is os.environ and type(key := values["key"]) is str else ""


@planner
def _plan_setters(frame: FrameType, origin: Origin, plan: Plan) -> None:
    if (
        not watched.SETTERS.keys().isdisjoint(frame.f_code.co_names)
        or frame.f_code.co_qualname == "ContextProp.__set__"
    ):
        plan.calls.append(_calling_a_setter)
    if origin in PROGRAM and not _FACTORIES.isdisjoint(frame.f_code.co_names):
        plan.calls.append(partial(_making_a_tensor, calls_that_may_name("dtype", frame.f_code)))
    if origin in PROGRAM and "get_default_dtype" in frame.f_code.co_names:
        plan.calls.append(_asking_for_the_dtype)


def _asking_for_the_dtype(frame: FrameType, function: Any, first: object) -> bool:
    """The shims put a saved value back rightly. So this counts only if the answer is another request's."""
    if type(function) not in (BuiltinFunctionType, FunctionType) or function.__name__ != "get_default_dtype":
        return False
    if any(DTYPE_SETTING in flow.at_the_end for flow in flows.setters.copy()):
        history.read(frame, [(SETTINGS, watched.DEFAULT_DTYPE)])
    return True


def _making_a_tensor(with_dtype: set[int], frame: FrameType, function: Any, first: object) -> bool:
    is_factory = type(function) is BuiltinFunctionType and function.__name__ in _FACTORIES
    if not is_factory or function.__module__ != "torch" or frame.f_lasti in with_dtype:
        return False
    if history.is_new_read(SETTINGS, watched.DEFAULT_DTYPE):
        history.read(frame, [(SETTINGS, watched.DEFAULT_DTYPE)])
    return True


def _calling_a_setter(frame: FrameType, function: Any, value: object) -> bool:
    if type(function) is FunctionType:  # a setter that the shims guard
        function = getattr(function, "__wrapped__", function)
    if type(function) is BuiltinFunctionType and (setter := watched.SETTERS.get(function.__name__)):
        label, getter = setter
        remedy = remedies.DEFAULT_DTYPE if label == watched.DEFAULT_DTYPE else remedies.SETTING
        try:
            old = watched.setting(getter)
        except (AttributeError, RuntimeError) as error:  # an older torch; the two TF32 interfaces mixed
            pass_on_interruption(error)
            old = UNKNOWN
        change = Change("setting", label, "", remedy, setting=DTYPE_SETTING if label == watched.DEFAULT_DTYPE else None)
        _write(frame, SETTINGS, label, change, value, old, _SETTER_DEPTH)
    return True


def swapper_at(site: Site, *, is_programs: bool) -> Handler:
    """Return the handler for a store that may be on a module, a class or a holder."""
    return partial(_swapping, site, is_programs)


def _swapping(site: Site, is_programs: bool, frame: FrameType) -> bool:
    owner: Any = sys.modules.get(module_of(frame)) if site.action == "store global" else value_of(site.owner, frame)
    name, new = value_of(site.name, frame), value_of(site.value, frame)
    if type(name) is not str or type(owner).__module__ == watched.CONFIG_CLASSES:
        return False
    if str(type(owner).__module__).startswith("torch.backends"):
        return _storing_a_setting(frame, owner, name, new)
    if issubclass(type(owner), (ModuleType, type)):
        return _storing_a_global(site, is_programs, frame, owner, name, new)
    return is_programs and _storing_on_a_holder(frame, owner, name, new)


def _storing_on_a_holder(frame: FrameType, owner: object, name: str, new: object) -> bool:
    if frame.f_code.co_name == "__init__" or not is_watched(owner) or kind_of(owner) != "holder":
        return False
    if not hasattr(type(class_attribute(type(owner), name)), "__set__"):  # a setter's own stores are watched
        changed(frame, owner, name, new, attribute_of(owner, name), meets_writes=False)
    return True


def _storing_a_global(site: Site, is_programs: bool, frame: FrameType, owner: Any, name: str, new: object) -> bool:
    if issubclass(type(owner), ModuleType):
        home = label = own_attributes(owner).get("__name__", "")
    else:
        home, label = str(owner.__module__), owner.__qualname__
    old = attribute_of(owner, name)
    if home.partition(".")[0] not in LIBRARIES:
        if site.value.form is Form.CONSTANT or not is_programs:
            _puts_back(owner, name, UNKNOWN, old)
            return is_programs
        if not _puts_back(owner, name, new, old):
            return True
    # Every model's code uses these, and most are C, whose calls send no event.
    holder, key = (SETTINGS, f"{label}.{name}") if label == "torch.nn.functional" else (owner, name)
    change = Change("global", f"{label}.{name}", "", remedies.SWAP)
    if _write(frame, holder, key, change, new if home.partition(".")[0] in LIBRARIES else UNKNOWN, old, _SETTER_DEPTH):
        for function in (old, new):
            if type(function) is FunctionType:
                add_start(function.__code__, (id(holder), key), partial(_using, holder, key))
    return True


def _puts_back(owner: object, name: str, new: object, old: object) -> bool:
    replaced, key = clocks.current().replaced, (id(owner), name)
    if new is UNKNOWN or key not in replaced or replaced[key]() is not new:
        replaced.setdefault(key, ref(old) if type(old).__weakrefoffset__ else lambda: old)
        return False
    del replaced[key]
    return new is not old and new is not None  # a weak reference gives that too, and a cache is emptied with it


@at_start("contextlib", "_RedirectStream.__exit__")
def _ending_a_redirection(frame: FrameType) -> None:
    name = frame.f_locals["self"]._stream
    _write(frame, sys, name, Change("global", f"sys.{name}", "", remedies.SWAP), UNKNOWN, UNKNOWN, 0)


def _using(owner: object, name: str, frame: FrameType) -> None:
    if history.is_new_read(owner, f".{name}"):
        history.read(frame, [(owner, name)])


def _storing_a_setting(frame: FrameType, owner: object, name: str, new: object) -> bool:
    label = f"{own_attributes(owner).get('__name__', 'torch.backends')}.{name}"
    if all(label != known for known, _ in watched.SETTERS.values()):  # those are seen as their setter is called
        try:
            old = getattr(owner, name)
        except (AttributeError, RuntimeError) as error:
            pass_on_interruption(error)
            old = UNKNOWN
        change = Change("setting", label, "", remedies.SETTING)
        _write(frame, SETTINGS, label, change, new, old, _SETTER_DEPTH)
    return True
