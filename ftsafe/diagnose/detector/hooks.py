"""A forward hook that a request adds, fires and removes was meant for that request. It races with any other firing.

One that its maker never fires is for everyone, and one that asks which thread it is on is written for that.
"""

import threading
from contextvars import ContextVar
from types import FrameType, FunctionType
from typing import Any
from weakref import WeakValueDictionary, ref

from ftsafe._code.resolver import attribute_of, own_attributes
from ftsafe._patching.side_table import SideTable
from ftsafe._torch import watched
from ftsafe.diagnose.detector import clocks, history, remedies
from ftsafe.diagnose.detector.events import add_start, at_return, at_start
from ftsafe.diagnose.detector.history import Change
from ftsafe.diagnose.detector.objects import changed, is_in_a_call
from ftsafe.diagnose.detector.origins import origin_of, outward

_FIRING = "firing"
_ASKS = {"get_ident", "get_native_id", "current_thread", "current_task"}
_hooked: SideTable[ref[object]] = SideTable(lambda: ref(object))
"""By handle: the module."""
_programs: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The handles of the program's hooks, by their ids."""


@at_return(watched.MODULES, "Module.register_forward_hook", "Module.register_forward_pre_hook")
def _hooking(frame: FrameType, handle: Any) -> None:
    maker = next(each for each in outward(frame.f_back) if origin_of(each) != "ftsafe")
    if origin_of(maker) != "library" and (function := _function_of(frame.f_locals["hook"])) is not None:
        _programs[handle.id] = handle
        add_start(function.__code__, _FIRING, _firing)
    elif origin_of(maker) != "library" or not is_in_a_call(frame):
        return
    _hooked.setdefault(handle, ref(frame.f_locals["self"]))


def _function_of(hook: Any) -> FunctionType | None:
    choices = hook, getattr(hook, "__func__", None), getattr(hook, "func", None), attribute_of(type(hook), "__call__")
    return next((each for each in choices if type(each) is FunctionType), None)


def _firing(frame: FrameType) -> None:
    if frame.f_back is None or (handle := _programs.get(frame.f_back.f_locals.get("hook_id", -1))) is None:
        return
    names, variables = frame.f_code.co_names, list(frame.f_locals.values())
    known = [*variables, *map(frame.f_globals.get, names)]
    known += [own_attributes(each).get(name) for each in variables[:1] for name in names]
    if _ASKS.isdisjoint(names) and not any(issubclass(type(each), threading.local | ContextVar) for each in known):
        history.read(frame, [(handle, _FIRING)])


@at_start("torch.utils.hooks", "RemovableHandle.remove")
def _unhooking(frame: FrameType) -> None:
    if (hooked := _hooked.get(handle := frame.f_locals["self"])) is None or (module := hooked()) is None:
        return
    if handle.id not in _programs:
        changed(frame, module, "forward hooks")
    elif clocks.current().slot in history.state.records[handle].reads.get(_FIRING, ()):
        change = Change("attribute", f"a hook on {type(module).__name__}", "", remedies.HOOK, meets_writes=False)
        history.write(frame, handle, _FIRING, change)
