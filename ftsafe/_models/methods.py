"""A module's own methods. One is a call from its start if it is known to run a layer, and otherwise once it does.

A method that runs none, such as `stop` or `progress`, never waits. `sys.monitoring` says when one starts and ends, so
the classes stay as they are for code that compares their functions or looks at its caller's frame. A generator can end
with no event, so `every_module` wraps those.
"""

import atexit
import sys
from _thread import get_ident
from functools import partial
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, CO_OPTIMIZED
from threading import local
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any
from weakref import ref

from torch.nn import Module

from ftsafe._code.expressions import Path
from ftsafe._code.loops import loops_in
from ftsafe._code.reach import reach
from ftsafe._code.resolver import class_attribute, own_attributes
from ftsafe._libraries import is_from_a_library
from ftsafe._models import facts, watching
from ftsafe._models.calls import Call, running_methods
from ftsafe._models.gate import before_a_call
from ftsafe._models.likely_writes import likely_stores
from ftsafe._models.model_claim import ModelClaim
from ftsafe._models.parts import Parts
from ftsafe._models.sole_use import claim_for
from ftsafe._patching.patch import Patch
from ftsafe._patching.side_table import SideTable
from ftsafe._process.fork import LeafLock
from ftsafe._process.monitoring import DISABLE, Monitor, frame_of
from ftsafe._sync.generators import follow_generator
from ftsafe._sync.request import blocks
from ftsafe._torch import names
from ftsafe._torch.eager import never_compiled

_RESUMABLE = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_TORCHS_GLOBALS = vars(sys.modules[Module.__module__])
_lock = LeafLock()
_SPECIAL_CALLS = ("__call__", "__getitem__", "__next__")


class Method:
    """What is known of one method of one class."""

    def __init__(self, module: Module, name: str) -> None:
        found = reach(type(module), name)
        layers = [is_locked for path, is_locked in found.calls if _is_a_layer(module, path)]
        loops = {loop for code in found.codes for loop in loops_in(code)}
        # It makes a runner for the layers when first asked, and that store has to be inside the call too.
        has_a_runner = not {store.path for store in found.stores}.isdisjoint(path for path, _ in found.calls)
        has_a_runner &= any(len(path) == 1 and _is_a_layer(module, path) for path in found.loads)
        self.name, self.runs_a_layer = name, bool(layers) or has_a_runner or name in ("forward", "__call__")
        self.stores = bool(found.stores)
        self.is_open_ended, self.is_known_to_end = "while" in loops, not loops
        # Hogwild, and a loop that runs its layers under a lock of its own, order themselves. Their steps are calls.
        trains = {"backward", "step"} <= {name for code in found.codes for name in code.co_names}
        orders_itself = trains or (self.is_open_ended and bool(layers) and all(layers))
        self.is_left_alone = orders_itself and not likely_stores(module, Parts(ref(module)), name)


def _is_a_layer(module: Any, path: Path) -> bool:
    """Say whether to call what `path` names is sure to run a layer. An item of a list has the list's path."""
    for name in path:
        if name in ("forward", "generate", "__call__"):
            break
        if (module := dict(list(own_attributes(module).get(names.CHILDREN, {}).items())).get(name)) is None:
            return False
    return True


_methods = SideTable[dict[str, Method]](dict)


class Run:
    """One run of a method, which is in `running_methods` from its start to its end."""

    claim: ModelClaim | None = None
    has_begun = False

    def __init__(self, module: Module, name: str) -> None:
        known = _methods[type(module)]
        self.module, self.method = module, known.get(name) or known.setdefault(name, Method(module, name))

    def start(self, frame: FrameType) -> None:
        running_methods[frame] = self
        if id(frame.f_code) in _unwatched:
            _watch(frame.f_code)
        if self.method.runs_a_layer:
            begin_running_methods()

    def begin(self, frame: FrameType) -> None:
        method, self.has_begun = self.method, True
        method.runs_a_layer = True
        if method.is_left_alone:
            return
        is_a_generator = bool(frame.f_code.co_flags & CO_GENERATOR)
        lasts = is_a_generator or not method.is_known_to_end
        if not is_a_generator and _is_covered(self.module):
            return
        if claim := claim_for(self.module, method.name, (), {}, lasts=lasts):
            self.claim = claim
            if lasts:
                claim.may_be_endless, claim.is_open_ended = True, is_a_generator or method.is_open_ended
            claim.begin()
            if is_a_generator:
                follow_generator(claim, frame)
            elif type(claim) is Call:
                watching.watch_code(frame.f_code, frame.f_globals)

    is_finalizing = staticmethod(sys.is_finalizing)

    def end(self, frame: FrameType, error: BaseException | None) -> None:
        if self.is_finalizing():  # a generator may be closed after this module's globals have gone
            return
        if (claim := self.claim) is not None:
            try:
                if error is not None:
                    claim.abandon_inner_claims(error)
                claim.end(has_returned=error is None)
            except BaseException as interruption:
                claim.abandon(interruption)
                running_methods.pop(frame, None)
                raise
            if error is not None:  # it may have cut `begin` short
                claim.abandon(error)
            self.method.is_known_to_end |= error is None and not self.method.is_open_ended
        running_methods.pop(frame, None)


class _Function:
    def __init__(self, code: CodeType, name: str) -> None:
        self.reference = ref(code, partial(_forget, _functions, _unwatched, id(code)))
        self.name = name


_functions: dict[int, _Function] = {}
"""The methods that have been seen to start, by the id of their code."""
_unwatched: set[int] = set()
"""Those that store nothing, and have run only inside calls or with no layer. They are found on the stack."""


def _forget(functions: dict[int, _Function], unwatched: set[int], key: int, _: object) -> None:
    functions.pop(key, None)
    unwatched.discard(key)


@never_compiled
def begin_running_methods() -> None:
    """A layer is about to run outside any call that covers it. Make calls of the methods that led here."""
    if not (running_methods or _unwatched):
        return
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame in running_methods or id(frame.f_code) in _unwatched:
            found.append(frame)
        frame = frame.f_back
    for frame in reversed(found):
        if (run := running_methods.get(frame) or _found_running(frame)) is not None and not run.has_begun:
            run.begin(frame)


def _found_running(frame: FrameType) -> Run | None:
    code = frame.f_code
    if (module := _module_of(frame)) is None or _is_covered(module) or not _gets_events():
        return None
    # A `forward` that torch has called has been through the interceptor.
    if (caller := frame.f_back) is not None and caller.f_globals is _TORCHS_GLOBALS:
        return None
    run = running_methods[frame] = Run(module, _functions[id(code)].name)
    _watch(code)
    return run


def _watch(code: CodeType) -> None:
    with _lock:
        _monitor.watch_everywhere("PY_START", "PY_UNWIND")  # the second cannot be had for one function
        _monitor.watch(code, "PY_START", "PY_RETURN")
        _unwatched.discard(id(code))


def _stop_watching(code: CodeType) -> None:
    """It is listed first, and a run lists itself before it looks here, so none is left without its end."""
    with _lock:
        _unwatched.add(id(code))
        if any(frame.f_code is code for frame in running_methods.copy()):
            _unwatched.discard(id(code))
        else:
            _monitor.watch(code)


def _is_covered(module: Module) -> bool:
    key, thread = id(module), get_ident()
    for block in blocks.get():
        if block.thread == thread and (key in block.inside or getattr(block, "target", None) is module):
            return True
    return False


def _module_of(frame: FrameType) -> Module | None:
    variables = frame.f_locals
    first = variables.get(frame.f_code.co_varnames[0])
    if type(variables) is dict and "locals" not in frame.f_code.co_names:
        variables.clear()  # before Python 3.13 it is a copy, which would keep the arguments alive
    return first if issubclass(type(first), Module) else None


def may_be_a_method(home: str) -> bool:
    """Of the libraries' own code, only the models' is looked at. The rest has shims."""
    package = home.partition(".")[0]
    if package == "torch" or package in sys.stdlib_module_names or home.startswith(watching.OWN):
        return False
    return ".models." in home or not is_from_a_library(home)


def _name_in(module: Module, code: CodeType) -> str | None:
    """Return the name under which a module has this code as a method."""
    for holder in (*(kind := type(module)).__mro__, module):
        for name, member in vars(holder).copy().items() if holder is not Module else ():
            if name.endswith("__") and name not in _SPECIAL_CALLS:
                continue
            if type(member) is (MethodType if holder is module else FunctionType) and any(
                each.__code__ is code for each in watching.functions_behind(member)
            ):
                return str(name)
    # A decorator may have hidden the function, and dynamo runs a copy of its code.
    is_named_so = code.co_varnames[0] == "self" and not code.co_name.endswith("__")
    return code.co_name if is_named_so and type(class_attribute(kind, code.co_name)) is FunctionType else None


def _first_start(code: CodeType) -> _Function | None:
    if not code.co_argcount or code.co_flags & _RESUMABLE or not code.co_flags & CO_OPTIMIZED or not before_a_call:
        return None
    frame = frame_of(code)
    if code.co_filename == "<ftsafe route>" or not may_be_a_method(home := watching.home_of(frame.f_globals)):
        return None
    if (module := _module_of(frame)) is None or (name := _name_in(module, code)) is None:
        return None
    if (facts.is_a_change(name) and hasattr(Module, name)) or type(module).__qualname__ in facts.only_functions:
        return None
    function = _functions.setdefault(id(code), _Function(code, name))
    if _is_covered(module) and (is_from_a_library(home) or not reach(type(module), name).stores):
        _unwatched.add(id(code))
    else:
        _watch(code)
    return function


@never_compiled
def _on_start(code: CodeType, offset: int) -> object:
    if (function := _functions.get(id(code)) or _first_start(code)) is None or id(code) in _unwatched:
        if code is not _probe.__code__:
            return DISABLE
        _probed.has_fired = True
    elif (module := _module_of(frame := frame_of(code))) is not None and not _is_covered(module):
        Run(module, function.name).start(frame)
    return None


@never_compiled
def _on_return(code: CodeType, offset: int, result: object) -> None:
    if running_methods and (run := running_methods.get(frame := frame_of(code))) is not None:
        run.end(frame, None)
        if not (run.method.runs_a_layer or run.method.stores):  # an accessor, for all that is known
            _stop_watching(code)


@never_compiled
def _on_unwind(code: CodeType, offset: int, error: BaseException) -> None:
    if running_methods and (run := running_methods.get(frame := frame_of(code))) is not None:
        run.end(frame, error)


_probed = local()


def _probe() -> None:
    pass


def _gets_events() -> bool:
    """Inside a debugger's callback there are none, so the end of a method would go unnoticed."""
    _probed.has_fired = False
    _probe()
    return bool(_probed.has_fired)


def watch_methods(patch: Patch) -> None:
    def stop() -> None:
        if begin_running_methods in before_a_call:
            before_a_call.remove(begin_running_methods)
            _unwatched.clear()
            _functions.clear()
            if not running_methods:  # or they would never end
                _monitor.close()

    if watching.is_available() and _monitor.is_available():
        before_a_call.append(begin_running_methods)
        _monitor.watch_everywhere("PY_START")
        patch.on_undo(stop)


_monitor = Monitor(PY_START=_on_start, PY_RETURN=_on_return, PY_UNWIND=_on_unwind)
atexit.register(_monitor.close)
