"""Which code has its sites watched.

A function is watched from when a call first starts it. One that has already run outside calls sends no such event, so
it is found in other ways: as the callee of watched code, as a hook, or as a method of a part's class that watched code
names. A site that proves harmless is switched off for good by its barrier.

A whole function is switched off only while no call in flight depends on barriers, and is on again before one begins.
"""

import atexit
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from inspect import CO_OPTIMIZED
from types import CodeType, FunctionType, MappingProxyType, MethodType
from typing import Any
from weakref import ref

from torch.nn import Module

from ftsafe._code.bytecode import read
from ftsafe._code.expressions import Action, Expression, Form, Site
from ftsafe._code.resolver import can_read_variables, class_attribute
from ftsafe._libraries import home_of_class, is_from_a_library, is_installed, is_third_party
from ftsafe._models import facts
from ftsafe._models.parts import Parts
from ftsafe._patching.side_table import SideTable
from ftsafe._process.fork import LeafLock
from ftsafe._process.monitoring import Monitor
from ftsafe._torch import names
from ftsafe._torch.eager import CAN_SKIP_FRAMES, is_made_by_dynamo

_NEVER_WATCHED = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "triton", "tqdm", "jinja2", "huggingface_hub"}
"""Their methods and functions are judged by name and first operand, as those in C are."""
_WATCHED_IN_TORCH = ("torch.nn.", "torch.ao.", "torch.optim.", "torch.utils.hooks")
OWN = (
    "ftsafe._",
    "ftsafe.shims",
    "ftsafe.diagnose",
    "ftsafe.stress.explorer",
    "ftsafe.stress.simulated",
    "ftsafe.pool",
)
_SETTERS = {f"Module.{name}" for name in ("__setattr__", "__delattr__", "register_buffer", "register_parameter")}
"""These are given the real operand, whoever calls them, so they are judged as they start."""
_RESHAPERS = _SETTERS | {
    f"Module.{name}" for name in ("add_module", names.CONVERT, "register_forward_hook", "register_forward_pre_hook")
}
_RESHAPERS |= {f"{kind}.{name}" for kind in ("ModuleList", "Sequential") for name in ("insert", "__delitem__")}
_TOO_COMMON = {"Module.add_module", "ModuleList.extend", "ModuleList.__iadd__"}  # each `layers[:count]` runs these
_TOO_COMMON |= {
    f"Module.{name}" for name in (names.CALL, f"{names.CALL}.<locals>.inner", names.OUTER_CALL, "state_dict")
}
_TOO_COMMON |= {
    f"Module.{name}" for name in ("named_modules", "named_children", "_named_members", "_save_to_state_dict")
}
_CACHED = type(cache(int))
_IDLE_EVENTS = 1000


class Code:
    def __init__(self, code: CodeType, home: str) -> None:
        self.reference = ref(code, partial(codes.pop, id(code)))
        self.home, self.is_librarys = home, is_from_a_library(home)
        is_torchs = home.startswith("torch.nn.modules.") and code.co_filename != "<ftsafe route>"
        self.is_setter = is_torchs and code.co_qualname in _SETTERS
        self.is_compiled = is_made_by_dynamo(code)
        self.is_watched = self.is_setter or (not self.is_compiled and may_be_watched(code, home))
        self.is_understood, self.is_ready = True, False
        self.lasting_events = ("PY_RETURN",) * (is_torchs and code.co_qualname in _RESHAPERS)
        self.events: tuple[str, ...] = ()
        self.calls: dict[int, Site] = {}
        self.instructions: dict[int, Site] = {}
        self.after_additions: dict[int, Site] = {}
        self.variables: dict[int, str] = {}
        """For the instructions that store on a plain variable, its name."""
        self.shortcuts: dict[int, Any] = {}
        """For a call, what `call_sites` has learnt of its last callee in C."""
        self.idle_events = 0

    def find_sites(self, code: CodeType) -> None:
        self.is_understood = (listing := read(code)).is_understood
        for site in listing.sites:
            if site.action is Action.CALL:
                self.calls[site.offset] = site
            elif _needs_a_barrier(site):
                self.instructions[site.offset] = site
                store = site.update or site
                is_store = store.action in (Action.STORE_ITEM, Action.STORE_ATTRIBUTE, Action.OPERATE)
                if is_store and has_no_source(store.target) and can_read_variables(code, site.offset):
                    self.variables[site.offset] = store.target.name
                if site.action is not Action.LOAD and site.next_offset >= 0:
                    self.after_additions[site.next_offset] = site
        self.events = ("CALL",) * bool(self.calls) + ("INSTRUCTION",) * bool(self.instructions)


def has_no_source(operand: Expression) -> bool:
    """Say whether it is a variable that the code does not show to come from an attribute."""
    return operand.form is Form.LOCAL and all(len(path) == 1 for path in operand.paths)


def _needs_a_barrier(site: Site) -> bool:
    if site.action is Action.LOAD:
        return site.update is not None and not site.update.target.is_fresh
    if site.action is Action.ENTER:  # a lock is kept somewhere, while `torch.no_grad()` is made on the spot
        return site.target.form is not Form.CALL
    return site.action is Action.UNWIND or (site.action is not Action.STORE_GLOBAL and not site.target.is_fresh)


codes: dict[int, Code] = {}
switched_off: dict[int, Code] = {}
_mentioned: set[str] = set()
_unmentioned: dict[str, list[ref[FunctionType]]] = {}
_called: set[str] = set()
_passed_over: dict[str, dict[int, tuple[ref[CodeType], str]]] = {}
_dormant: dict[str, list[Code]] = {}
_kept: set[str] = set()
_unfinished: list[type] = []
_classes = SideTable(bool)
_lock = LeafLock()
_monitor: Monitor
_has_ended = False


def listen(**callbacks: Callable[..., object]) -> None:
    global _monitor
    _monitor = Monitor(**callbacks)
    atexit.register(_end)


def is_available() -> bool:
    return CAN_SKIP_FRAMES and not _has_ended and _monitor.is_available()


def _end() -> None:
    """Finalizers run on after this module's globals have gone."""
    global _has_ended
    _has_ended = True
    _monitor.close()


def may_be_watched(code: CodeType, home: str) -> bool:
    if not code.co_flags & CO_OPTIMIZED or home.startswith(OWN) or code.co_filename == "<ftsafe route>":
        return False
    if home.startswith(_WATCHED_IN_TORCH):
        return code.co_qualname not in _TOO_COMMON
    return home.partition(".")[0] not in _NEVER_WATCHED


def matters_outside_calls(code: CodeType) -> bool:
    return code.co_qualname in _RESHAPERS or is_made_by_dynamo(code)


def home_of(namespace: dict[str, Any]) -> str:
    return home if type(home := namespace.get("__name__")) is str else ""


def watch_code(code: CodeType, namespace: dict[str, Any]) -> Code:
    """`namespace` has its globals."""
    if (known := codes.get(id(code))) is not None and known.is_ready:
        return known
    pending = [(code, namespace)]
    with _lock:
        done = []
        for each, names_of_each in pending:
            if (
                known := codes.get(id(each)) or codes.setdefault(id(each), Code(each, home_of(names_of_each)))
            ).is_ready:
                continue
            if known not in done:
                done.append(known)
                if known.is_watched and not known.is_setter:
                    known.find_sites(each)
                    pending += _leads_from(each, names_of_each) if not known.is_librarys else ()
                if group := _group_of(known.home, each.co_qualname):
                    _dormant.setdefault(group, []).append(known)
                else:
                    _monitor.watch(each, *known.events, *known.lasting_events)
        for known in done:
            known.is_ready = True
    return codes[id(code)]


def _group_of(home: str, name: str) -> str | None:
    """Return the entry of `facts.made_for_each_call` that covers a class or function, unless a model keeps one."""
    groups = facts.made_for_each_call.intersection((home, f"{home}.{name.partition('.')[0]}"))
    return next(iter(groups - _kept), None)


def _leads_from(code: CodeType, namespace: dict[str, Any]) -> Iterator[tuple[CodeType, dict[str, Any]]]:
    """Yield what third-party code may have run for it by code that is not watched, such as `map` or a property."""
    yield from ((inner, namespace) for inner in code.co_consts if isinstance(inner, CodeType))
    _mentioned.update(code.co_names)
    called = {id(site.target) for site in read(code).sites if site.action is Action.CALL}
    loads = [site.target for site in read(code).sites if site.action is Action.LOAD and site.target.form is Form.GLOBAL]
    # Not in a package, where one class leads to the next until all of it is watched.
    named: list[Any] = [namespace.get(each.name) for each in loads] if _is_the_programs(code) else []
    for kind in (each for each in named if issubclass(type(each), type)):
        if not is_installed(home_of_class(kind)):
            watch_class(kind)
    found = [namespace.get(each.name) for each in loads if id(each) not in called]
    found += [reference() for name in code.co_names for reference in _unmentioned.pop(name, ())]
    for function in (each for value in found if type(value) is FunctionType for each in functions_behind(value)):
        yield function.__code__, function.__globals__
    if _is_the_programs(code):
        for name in {site.target.last_name for site in read(code).sites if site.action is Action.CALL}:
            _called.add(name)
            for reference, home in list(_passed_over.pop(name, {}).values()):
                if (method := reference()) is not None:
                    yield method, {**getattr(sys.modules.get(home), "__dict__", {}), "__name__": home}


def _is_the_programs(code: CodeType) -> bool:
    return "site-packages" not in code.co_filename


def pass_over(code: CodeType, namespace: dict[str, Any]) -> bool:
    """A function has started outside any call. False if it has to be watched all the same.

    A site is switched off at its first callee, and later the name may mean another class's method. So the program's own
    methods are watched by name.
    """
    if id(code) in _passed_over.get(code.co_name, ()):  # another monitor keeps the event on
        return True
    home = home_of(namespace)
    is_a_method = "." in code.co_qualname and not code.co_name.startswith(("__", "<"))
    if not (is_a_method and is_third_party(home) and _is_the_programs(code) and may_be_watched(code, home)):
        return True
    with _lock:
        if code.co_name not in _called:
            others = _passed_over.setdefault(code.co_name, {})
            others[id(code)] = ref(code, partial(others.pop, id(code))), home
        return code.co_name not in _called


def functions_behind(callee: Any) -> list[FunctionType]:
    """Return the functions that a call of `callee` runs, from the outermost wrapper in."""
    found: list[FunctionType] = []
    while True:
        kind = type(callee)
        if kind is FunctionType and callee not in found:
            found.append(callee)
            callee = vars(callee).get("__wrapped__")
        elif kind in (MethodType, classmethod, staticmethod):
            callee = callee.__func__
        elif kind is _CACHED:
            callee = callee.__wrapped__
        elif kind is partial:
            callee = callee.func
        elif (
            type(method := class_attribute(kind, "forward" if issubclass(kind, Module) else "__call__")) is FunctionType
        ):
            if method in found:
                return found
            callee = method
        else:
            return found


def watch_callee(callee: Any) -> bool:
    """Watch what a call of `callee` runs. Say whether its stores will be seen from within."""
    if issubclass(type(callee), type):
        watch_class(callee)
        return watch_callee(class_attribute(callee, "__init__"))
    functions = functions_behind(callee)
    found = [watch_code(function.__code__, function.__globals__) for function in functions]
    if functions and type(registry := vars(functions[0]).get("registry")) is MappingProxyType:  # singledispatch
        for implementation in list(registry.values()):
            watch_callee(implementation)
    return bool(found) and found[-1].is_watched


def is_known(callee: Any) -> bool:
    """Say whether `watch_callee` would have nothing to do."""
    if issubclass(type(callee), type):
        return bool(_classes.get(callee))
    functions = functions_behind(callee)
    return all(
        id(each.__code__) in codes or not may_be_watched(each.__code__, home_of(each.__globals__)) for each in functions
    )


def watch_class(kind: type) -> None:
    if not _classes.get(kind):
        with _lock:
            if kind not in _unfinished:  # its methods may name it
                try:
                    _unfinished.append(kind)
                    _watch_methods(kind)
                finally:
                    _unfinished[:] = [each for each in _unfinished if each is not kind]


def _watch_methods(kind: type) -> None:
    for base in kind.__mro__:
        if not _classes.get(base) and is_third_party(home_of_class(base)):
            for name, member in vars(base).copy().items():
                for function in (member.fget, member.fset, member.fdel) if type(member) is property else (member,):
                    if type(function) in (FunctionType, classmethod, staticmethod):
                        _watch_method(name, function, is_hook=overrides_a_library(kind, name))
    if issubclass(kind, Module):
        watch_callee(class_attribute(kind, "forward"))
    _classes.setdefault(kind, True)


def overrides_a_library(kind: type, name: str) -> bool:
    return any(name in vars(base) and is_from_a_library(home_of_class(base)) for base in kind.__mro__)


def _watch_method(name: str, method: Any, *, is_hook: bool) -> None:
    with _lock:
        if name in _mentioned or ((is_hook or name.endswith("__")) and name not in ("__init__", "__del__")):
            watch_callee(method)
        elif functions := functions_behind(method):
            _unmentioned[name] = [*(each for each in _unmentioned.get(name, ()) if each()), ref(functions[0])]


def watch_parts(parts: Parts) -> None:
    with _lock:  # or a second thread could go on before the events are on
        _monitor.watch_everywhere("PY_START")
    for kind in filter(None, (reference() for reference in parts.own_classes.copy())):
        watch_class(kind)
        for base in kind.__mro__:
            if group := _group_of(home_of_class(base), base.__qualname__):
                with _lock:
                    for known in _dormant.pop(group, ()):
                        if (code := known.reference()) is not None:
                            _monitor.watch(code, *known.events)
                    _kept.add(group)
    homes = {str(getattr(reference(), "__module__", "")).partition(".")[0] for reference in parts.own_classes.copy()}
    parts.may_hide_a_cache = parts.has_loose_parts() and any(
        group.partition(".")[0] in homes for group in facts.made_for_each_call - _kept
    )
    for reference in list(parts.functions.values()):
        watch_callee(reference())


def count_idle_event(known: Code, is_needed: Callable[[], bool]) -> None:
    """A site has fired where no call needs it. `is_needed` says whether any call in flight depends on barriers."""
    known.idle_events += 1
    if known.idle_events >= _IDLE_EVENTS and (code := known.reference()) is not None:
        known.idle_events = 0
        with _lock:
            # Listed first: a call lists itself among the holders, and then looks here.
            was_off, switched_off[id(code)] = id(code) in switched_off, known
            if not is_needed():
                _monitor.watch(code, *known.lasting_events)
            elif not was_off:
                del switched_off[id(code)]


def switch_on() -> None:
    with _lock:
        for key, known in list(switched_off.items()):
            if (code := known.reference()) is not None:
                _monitor.watch(code, *known.events, *known.lasting_events)
            del switched_off[key]
