"""Stop a call just before it writes to its object.

`sys.monitoring` reports each function's first start. If that is inside a call, or the function is a method of a shared
object's class, its `sites` are watched from then on. A site that does not run costs nothing. One that runs, and proves
to write elsewhere, is switched off, though not before the first call of its kind has ended. The `__setattr__` of
modules and configs is always watched, and so covers every caller.
"""

import atexit
import sys
from collections.abc import Callable, Iterator
from functools import partial
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType, FunctionType
from typing import Any
from weakref import ref

import torch
from torch.nn import Module

from ftsafe._models.access_sets import write_for
from ftsafe._models.conditions import is_rare, kept_per_call, needs_no_barrier
from ftsafe._models.history import History, Write
from ftsafe._models.sites import How, Site, Target, Variables, root_of, sites_in, targets, value_of
from ftsafe._models.state import (
    ABSENT,
    ATOMS,
    CONTAINERS,
    Path,
    State,
    attribute_of,
    is_config,
    is_from_a_library,
    is_ownable,
    key_of,
)
from ftsafe._models.stores import Store
from ftsafe._process.fork import after_fork
from ftsafe._process.monitoring import DISABLE, Monitor, frame_of, restart
from ftsafe._sync.head_starts import after_the_first
from ftsafe._sync.lock import Claim
from ftsafe._sync.request import blocks
from ftsafe._torch.eager import CAN_SKIP_FRAMES, is_made_by_dynamo, never_compiled
from ftsafe._torch.scripted import is_scripted
from ftsafe._torch.tensors import are_equal

_SETTERS = {f"{name}.__setattr__" for name in ("Module", "PretrainedConfig", "PreTrainedConfig")}
_NEVER_WATCHED = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "triton", "tqdm", "jinja2", "huggingface_hub"}
_OWN = ("ftsafe._", "ftsafe.shims", "ftsafe.diagnose", "ftsafe.stress.explorer")
_BUILDING = {"Module.add_module", "ModuleList.extend", "ModuleList.__iadd__"}
"""Each `layers[:count]` in a forward runs these on a new list. So they are not watched, and their callers are."""
_MOST_MISSES = 256


class Watched(Claim):
    """A call whose stores are watched."""

    target: Any
    history: History
    state: State
    judged: set[Site] | None = None
    """The sites that this call has its turn for."""
    excused: frozenset[int] = frozenset()
    """The keys of what it has written to without needing a turn."""
    stored: dict[str, bool] | None = None
    """The attributes that it has stored, and whether the first new value was made from the old."""
    has_written = False

    def before_write(self, write: Write, *, is_rare: bool) -> None:
        raise NotImplementedError

    def before_compiled_code(self) -> None:
        raise NotImplementedError

    def walk_again(self) -> bool:
        """Bring `state` up to date, unless that has been done too often in vain. Say whether it was."""
        raise NotImplementedError


class _Code:
    def __init__(self, code: CodeType, home: str) -> None:
        self.reference = ref(code, partial(_codes.pop, id(code)))
        self.is_setter = code.co_qualname in _SETTERS and is_from_a_library(home)
        self.is_compiled = is_made_by_dynamo(code)
        self.first = code.co_varnames[0] if code.co_argcount else ""
        self.classes = _classes_around(code, home)
        self.sites: dict[int, Site] = {}
        if self.is_setter:
            owner, name, value = (("variable", name) for name in code.co_varnames[:3])
            self.sites[0] = Site(How.STORES, owner, name, value)
        # Before 3.13, reading a frame's variables changes the dict that `locals()` gave out.
        if self.is_setter or self.is_compiled or (sys.version_info < (3, 13) and "locals" in code.co_names):
            return
        try:
            found = sites_in(code)
        except Exception:  # bytecode of a shape that is not known here, for which `uses` predicts a store
            return
        is_known = is_from_a_library(home)
        self.sites = {
            offset: site for offset, site in found.items() if not is_known or (site.may_alias and not site.is_early)
        }


_codes: dict[int, _Code] = {}
_shared_classes: set[tuple[str, str]] = set()
_kinds_seen: set[int] = set()
first_calls: dict[Watched, None] = {}
"""The calls in flight for whose sake no site is switched off."""
after_fork(first_calls.clear)
_has_ended = False


def are_available() -> bool:
    return CAN_SKIP_FRAMES and not _has_ended and _monitor.is_available()


@atexit.register
def _end() -> None:
    """Finalizers run on after this module's globals have gone."""
    global _has_ended
    _has_ended = True
    _monitor.close()


def watch(call: Watched, kind: object) -> None:
    """See every store that `call` makes, even at sites that were switched off, unless a like call has been seen."""
    first_calls[call] = None
    if are_available() and (key := hash((call.state.classes, kind))) not in _kinds_seen:
        _shared_classes.update(call.state.classes)
        _monitor.watch_everywhere("PY_START")
        restart()
        _kinds_seen.add(key)


def _calls() -> list[Watched]:
    """Return the calls that the running code is inside, outermost first."""
    return [block for block in reversed(blocks.get()) if isinstance(block, Watched) and block.is_open]


@never_compiled
def _on_start(code: CodeType, offset: int) -> object:
    if (known := _codes.get(id(code))) is None:
        home = frame_of(code).f_globals.get("__name__")
        if not _is_worth_watching(code, home := home if type(home) is str else ""):
            return DISABLE
        known = _read(code, home)
    if known.is_setter:
        _on_setattr(known, frame_of(code))
        return None
    if known.is_compiled:
        for call in _calls():
            call.before_compiled_code()
        return None
    if known.sites:
        _monitor.watch(code, "INSTRUCTION")
    return DISABLE


def _read(code: CodeType, home: str) -> _Code:
    key = id(code)
    return after_the_first(key, lambda: _codes.get(key) or _codes.setdefault(key, _Code(code, home)))


def _on_setattr(setter: _Code, frame: FrameType) -> None:
    variables, (_, name, value, *_) = frame.f_locals, frame.f_code.co_varnames
    owner: Any = variables.get(setter.first)
    if variables.get(name) == "training" and owner.__dict__.get("training") is variables.get(value):
        return  # many calls begin with `eval()`
    if id(owner) not in State.walked and getattr(frame.f_back, "f_code", frame.f_code).co_name == "__init__":
        return
    if calls := _calls():
        _judge(setter.sites[0], frame, calls, looks_again=issubclass(type(owner), Module))
    else:
        _notice_change(owner, variables.get(value))


def _is_worth_watching(code: CodeType, home: str) -> bool:
    if code.co_qualname in _SETTERS or is_made_by_dynamo(code):
        return True
    return _may_be_watched(code, home) and bool(_calls() or _shared_classes.intersection(_classes_around(code, home)))


def _may_be_watched(code: CodeType, home: str) -> bool:
    if not code.co_flags & CO_OPTIMIZED or home.startswith(_OWN) or code.co_qualname in _BUILDING:
        return False
    return home.partition(".")[0] not in _NEVER_WATCHED or home.startswith(("torch.nn.", "torch.ao.", "torch.optim."))


def _classes_around(code: CodeType, home: str) -> list[tuple[str, str]]:
    """Return the names that the class of a method may have. A constructor's object is not shared yet."""
    parts = [] if code.co_name == "__init__" else code.co_qualname.split(".")
    return [(home, ".".join(parts[:length])) for length in range(1, len(parts))]


def _notice_change(owner: object, value: object) -> None:
    if id(owner) in State.walked:
        if is_ownable(value) and not issubclass(type(value), torch.Tensor):
            State.expire_all()
        else:
            State.settings = object()


@never_compiled
def _on_instruction(code: CodeType, offset: int) -> object:
    if (known := _codes.get(id(code))) is None or (site := known.sites.get(offset)) is None:
        return DISABLE
    calls = _calls()
    if calls and (site in (calls[-1].judged or ()) or (len(calls) == 1 and site.label in calls[0].state.harmless)):
        return None
    is_own = site.may_alias and not _shared_classes.isdisjoint(known.classes)
    if calls:
        # The object may have gained the target since it was walked. It is worth a look if this is the last chance.
        looks_again = is_own or site.has_hit or (not first_calls and not is_from_a_library(_home_of(code)))
        if _judge(site, frame_of(code), calls, looks_again=looks_again):
            site.has_hit = True
            return None
    elif is_own and "module" in code.co_varnames[1:3]:  # a layer is added to a container
        variables = frame_of(code).f_locals
        _notice_change(variables.get(known.first), variables.get("module"))
    site.misses += bool(calls) or not is_own
    if site.has_hit or (is_own and root_of(site.target) == known.first):
        return None
    return None if (is_own or first_calls) and site.misses < _MOST_MISSES else DISABLE


def _home_of(code: CodeType) -> object:
    return frame_of(code).f_globals.get("__name__")


def _judge(site: Site, frame: FrameType, calls: list[Watched], *, looks_again: bool = False) -> bool:
    """Get a turn for each of `calls` whose object the site is about to change. Say whether its target is of one."""
    if site in (calls[-1].judged or ()):
        return True
    variable = partial(_variable, frame.f_locals, frame.f_globals)
    try:
        hits = list(_hits(site, variable, calls, looks_again))
        steps = [step for hit in hits if (step := _step_for(site, frame, variable, *hit))]
    except Exception as error:  # another thread is changing a container on the way, or an object is not what it seems
        write = Write(f"a store in {frame.f_code.co_name}() could not be judged ({type(error).__name__})", True)
        hits, steps = [], [partial(call.before_write, write, is_rare=True) for call in calls]
    for step in steps:
        step()
    if steps and len(steps) == len(hits) and hits[-1][0] is calls[-1]:
        calls[-1].judged = {site, *(calls[-1].judged or ())}
    return bool(hits)


def _variable(local: Any, outer: dict[str, Any], name: str) -> Any:
    return value if (value := local.get(name, ABSENT)) is not ABSENT else outer.get(name, ABSENT)


def _hits(site: Site, variable: Variables, calls: list[Watched], looks_again: bool) -> Iterator[Any]:
    found = [target for target in targets(site.target, variable) if _can_change(site, target)]
    for call in calls:
        for target in found:
            path = _path_to(target, call)
            if path is None and looks_again and call.walk_again() and (path := _path_to(target, call)) is not None:
                call.history.vain_walks = 0
            if path is not None:
                yield call, target, path


def _can_change(site: Site, target: Target) -> bool:
    kind = type(target.value)
    if not is_ownable(target.value):
        return False
    if site.how is How.OPERATES:  # a class's own `__iadd__` is watched itself
        return target.is_exact and kind not in (tuple, frozenset) and _is_unwatched(kind, "__iadd__", "__ior__")
    if site.how is How.CALLS and target.is_exact and hasattr(kind, site.method):
        if issubclass(kind, torch.Tensor):
            return site.method.endswith("_")
        return _is_unwatched(kind, site.method)
    # `self.add(x)` may be the call of a layer.
    return site.how is not How.CALLS or not (target.is_exact and issubclass(kind, Module))


def _is_unwatched(kind: type, *methods: str) -> bool:
    found = [method for name in methods if (method := getattr(kind, name, None))]
    functions = [method for method in found if type(method) is FunctionType]
    return bool(found) and not any(_may_be_watched(each.__code__, str(each.__module__)) for each in functions)


def _path_to(target: Target, call: Watched) -> Path | None:
    """What an attribute of a known part leads to is a part too, even if it is new."""
    if (root := call.target) is None:
        return None
    for length in range(len(target.trail), -1, -1):
        start = target.trail[length][0] if length < len(target.trail) else target.value
        if (path := call.state.path_to(start, root)) is not None:
            return [*path, *target.trail[length:]]
    return None


def _step_for(
    site: Site, frame: FrameType, variable: Variables, call: Watched, target: Target, path: Path
) -> Callable[[], None] | None:
    """Return what must happen before the store, if anything."""
    owner, key = target.value, value_of(site.name, variable)
    objects = [*(holder for holder, _ in path), owner]
    names = [*(name for _, name in path), key if type(key) is str else ""]
    if not call.state.harmless.isdisjoint(names):
        return None
    is_data = _is_data(owner)
    start = max((at for at, each in enumerate(objects) if not _is_data(each)), default=0)
    origin = _origin_of(frame)
    labels = [name for name in names[start : -1 if is_data and any(names[start:-1]) else None] if name]
    store = Store(origin.f_code.co_qualname, tuple(labels) or ("*",), False, str(origin.f_globals.get("__name__")))
    if not is_from_a_library(store.module) and origin is frame:
        call.stored = {
            labels[-1] if labels else "": site.is_update and not isinstance(owner, dict),
            **(call.stored or {}),
        }
    if site.how is How.ASSIGNS and target.is_exact and _has_watched_setter(owner):
        return lambda: None  # the setter decides, since it knows the value

    is_harmless = needs_no_barrier(store) or needs_no_barrier(store._replace(path=(names[-1] or "*",)))
    is_harmless |= names[-1] in kept_per_call and isinstance(getattr(type(owner), names[-1], None), property)
    # The program's own code may go on to rely on what it stored, so there even an equal value counts.
    is_known = is_from_a_library(store.module) or _is_torchs(_caller_of_setter(frame))
    may_be_equal = is_known and target.is_exact and store.path[-1] not in call.history.changed
    if is_harmless or (may_be_equal and _changes_nothing(site, owner, key, value_of(site.value, variable))):
        call.excused |= {key_of(each) for each in objects[start:]}
        return None
    if not is_rare(store) and store.path[-1] != "training":
        call.history.changed.add(store.path[-1])
    write = Write(
        write_for(type(objects[start]), store).reason,
        reaches_config=any(map(is_config, objects)),
        reaches_modules=any(issubclass(type(each), Module) for each in objects),
        objects=call.state.objects.intersection(map(id, objects[start:])),
    )
    return partial(call.before_write, write, is_rare=is_rare(store))


def _is_data(value: object) -> bool:
    return issubclass(type(value), (torch.Tensor, *CONTAINERS))


def _has_watched_setter(owner: object) -> bool:
    if issubclass(type(owner), Module):
        return not is_scripted(type(owner))
    return is_config(owner) and any(
        getattr(vars(base).get("__setattr__"), "__qualname__", "") in _SETTERS for base in type(owner).__mro__
    )


def _is_torchs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch.")


def _caller_of_setter(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_code.co_name.endswith("setattr__"):
        frame = frame.f_back
    return frame


def _origin_of(frame: FrameType) -> FrameType:
    """Return the frame that a store is blamed on: not a `__setattr__`, nor a method that every module has."""
    while frame.f_back and (
        frame.f_code.co_name.endswith("setattr__")
        or str(frame.f_globals.get("__name__")).startswith(("torch.nn.modules.module", *_OWN))
        or frame.f_code.co_filename == "<ftsafe route>"
    ):
        frame = frame.f_back
    return frame


def _changes_nothing(site: Site, owner: Any, key: Any, value: Any) -> bool:
    kind = type(owner)
    if site.method == "copy_":
        return are_equal(owner, value)
    if type(key) not in (str, int):
        return False
    if kind is set:
        return site.method == ("add" if key in owner else "discard")
    if issubclass(kind, dict) and site.method:
        return site.method == ("setdefault" if dict.__contains__(owner, key) else "pop")
    if issubclass(kind, dict):
        old = dict.get(owner, key, ABSENT)
    else:
        old = owner if key == "data" and issubclass(kind, torch.Tensor) else attribute_of(owner, str(key))
    if value is ABSENT or site.method:
        return False
    return old is value or (type(old) is type(value) and type(old) in ATOMS and bool(old == value))


_monitor = Monitor(PY_START=_on_start, INSTRUCTION=_on_instruction)
