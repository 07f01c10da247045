"""What belongs to a shared object: all that its attributes lead to, but for what is made to be shared by threads.

Nothing here runs the program's own code, such as a property or `__getattr__`, and nothing keeps an object alive.
"""

import io
import logging
import queue
import sys
import threading
from collections import deque
from collections.abc import Set
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from enum import Enum
from functools import partial
from time import monotonic
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple
from weakref import ReferenceType

import torch
from torch.nn import Module

from ftsafe._models.history import histories
from ftsafe._torch import names
from ftsafe._torch.tensors import fingerprint, memory_of

ABSENT: Any = object()
ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
CONTAINERS = (dict, list, tuple, set, frozenset, deque, bytearray)
LIBRARIES = frozenset({"torch", "transformers", "diffusers", "peft", "accelerate", "sentence_transformers"})
MADE_FOR_THREADS = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore, threading.Event),
    *(threading.Barrier, threading.Thread, threading.local, queue.Queue, queue.SimpleQueue, logging.Logger, io.IOBase),
    *(type, ModuleType, torch.Stream, Executor, Future, ContextVar),
)
_NOT_STATE = (*MADE_FOR_THREADS, *ATOMS, FunctionType, BuiltinFunctionType, MethodType, partial, ReferenceType, Enum)
_NOT_STATE_BY_NAME = {"PreTrainedTokenizerBase", "ProcessorMixin", "Accelerator", "ContinuousBatchingManager", "tqdm"}
_TABLES = (names.CHILDREN, names.PARAMETERS, names.BUFFERS)
_BOOKKEEPING = frozenset(vars(Module())) - {"training"} | {names.COMPILED_CALL}
_MOST_ITEMS = 2048
_MOST_HELPERS = 20_000
_MOST_BYTES = 1 << 20
_PLAIN_HELPERS = ("builtins", "collections", "types", "numpy")


def is_from_a_library(home: object) -> bool:
    return str(home).partition(".")[0] in LIBRARIES


def is_ownable(value: object) -> bool:
    kind = type(value)
    if kind in ATOMS or value is ABSENT:
        return False
    if issubclass(kind, (torch.Tensor, Module)) or kind in CONTAINERS:
        return True
    return not issubclass(kind, _NOT_STATE) and _NOT_STATE_BY_NAME.isdisjoint([base.__name__ for base in kind.__mro__])


def is_config(value: object) -> bool:
    return _is_config_class(type(value))


def _is_config_class(kind: type) -> bool:
    return any(base.__name__ in ("PretrainedConfig", "PreTrainedConfig") for base in kind.__mro__)


def is_array(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def key_of(value: Any) -> int:
    """Return an object's id. Views of one tensor or array have the same."""
    if issubclass(type(value), torch.Tensor):
        return memory_of(value)
    while is_array(value) and value.base is not None:
        value = value.base
    return memory_of(value) if issubclass(type(value), torch.Tensor) else id(value)


def own_attributes(value: object) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:  # it has none, or is a proxy for something that is missing
        return {}
    return found if issubclass(type(found), dict) else {}


def attribute_of(owner: Any, name: str) -> Any:
    """`getattr`, but ABSENT where it would take code to tell."""
    state = own_attributes(owner)
    if name == "__dict__":
        return state
    if (value := state.get(name, ABSENT)) is not ABSENT:
        return value
    for base in type(owner).__mro__:
        if (value := vars(base).get(name, ABSENT)) is not ABSENT:
            if type(value) is MemberDescriptorType:
                return _slot(owner, value)
            return ABSENT if hasattr(type(value), "__get__") else value
    tables = [state.get(table) for table in _TABLES] if issubclass(type(owner), Module) else []
    return next((table[name] for table in tables if table is not None and name in table), ABSENT)


def _slot(owner: object, slot: MemberDescriptorType) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return ABSENT


def contents(value: Any) -> list[tuple[str, Any]]:
    """Return what an object holds, each with its name, or "" for an item. Hooks belong to whoever added them."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return []
    state = {} if kind in CONTAINERS else dict.copy(own_attributes(value))
    if issubclass(kind, Module):
        found = [item for item in state.items() if item[0] not in _BOOKKEEPING]
        for table in _TABLES:
            found += list(state[table].items()) if table in state else ()
        return found
    found = [item for item in state.items() if type(item[0]) is str]
    if issubclass(kind, CONTAINERS) and 0 < _length(value) <= _MOST_ITEMS:
        base: Any = next(base for base in CONTAINERS if issubclass(kind, base))
        items = list(dict.values(value)) if base is dict else list(base.__iter__(value))
        found += [("", item) for item in items]
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            slots = [item for item in vars(base).copy().items() if type(item[1]) is MemberDescriptorType]
            found += [(name, _slot(value, slot)) for name, slot in slots]
    return found


def _length(value: Any) -> int:
    return next((base.__len__(value) for base in CONTAINERS if issubclass(type(value), base)), 0)


class Place(NamedTuple):
    key: int
    name: str
    parent: "Place | None"


def walk(root: Any, but_for: Set[str] = frozenset()) -> list[tuple[Any, Place]]:
    """Return each object that belongs to `root`, nearest first, without following the attributes `but_for`."""
    found, seen, helpers = [(root, Place(id(root), "", None))], {id(root)}, 0
    for value, place in found:
        if not issubclass(type(value), (Module, torch.Tensor)) and (helpers := helpers + 1) > _MOST_HELPERS:
            continue
        try:
            held = contents(value)
        except RuntimeError:  # another thread is changing it
            continue
        for name, item in held:
            if type(item) not in ATOMS and id(item) not in seen and name not in but_for and is_ownable(item):
                seen.add(id(item))
                found.append((item, Place(key_of(item), name, place)))
    return found


Path = list[tuple[Any, str]]
"""The objects from a root down, each with the attribute that leads on."""


class State:
    """Where each part of an object was when it was last walked."""

    version = object()
    """Replaced when some object may have gained or lost parts."""
    settings = object()
    """Replaced when an attribute of some part has been set from outside its calls."""
    walked: set[int] = set()  # noqa: RUF012
    """The keys of everything that has been walked since then, but for tensors."""

    def __init__(self, root: Any) -> None:
        self.made_in, began = State.version, monotonic()
        found = walk(root)
        self.places = {place.key: place for _, place in reversed(found)}
        objects = [value for value, _ in found if not issubclass(type(value), torch.Tensor)]
        self.objects = frozenset(map(id, objects))
        self.modules = frozenset(id(value) for value in objects if issubclass(type(value), Module))
        kinds = set(map(type, objects))
        config_kinds = {kind for kind in kinds if _is_config_class(kind)}
        self.configs = frozenset(id(value) for value in objects if type(value) in config_kinds)
        self.is_foreign = any(map(is_foreign, kinds))
        """Whether some of its code is from outside the libraries that ftsafe is tested on."""
        self.classes = frozenset(
            (str(base.__module__), base.__qualname__)
            for kind in kinds
            if issubclass(kind, Module) or is_foreign(kind)
            for base in kind.__mro__
        )
        known = filter(None, map(histories.get, objects))
        self.harmless = frozenset(name for history in known for name in history.harmless)
        State.walked.update(self.objects)
        self.made_at = monotonic()
        self.seconds = self.made_at - began

    @staticmethod
    def expire_all() -> None:
        State.version, State.settings, State.walked = object(), object(), set()

    def name_of(self, key: int) -> str:
        found, place = [], self.places.get(key)
        while place is not None:
            found.append(place.name)
            place = place.parent
        return ".".join(filter(None, reversed(found))) or "an attribute"

    def path_to(self, value: Any, root: Any) -> Path | None:
        """Return the way from `root` to `value`, if it is still there: by now, a key may be another object's."""
        steps, place = [], self.places.get(key_of(value))
        if place is None:
            return None
        while place.parent is not None:
            steps.append(place)
            place = place.parent
        path, holder = [], root
        for step in reversed(steps):
            path.append((holder, step.name))
            items = [attribute_of(holder, step.name)] if step.name else [item for _, item in contents(holder)]
            holder = next((item for item in items if type(item) not in ATOMS and key_of(item) == step.key), None)
            if holder is None:
                return None
        return path


def is_foreign(kind: type) -> bool:
    home = str(kind.__module__).partition(".")[0]
    return home not in LIBRARIES and home not in _PLAIN_HELPERS and home not in sys.stdlib_module_names


def picture(root: Any, harmless: Set[str]) -> dict[int, object]:
    """Return, by key, a shallow view of each part of `root`, to compare with a later one."""
    views: dict[int, object] = {}
    for value, place in walk(root, harmless):
        try:
            views.setdefault(place.key, _view_of(value, harmless))
        except Exception:  # a lazy parameter, or a container that another thread is changing
            continue
    return views


def _view_of(value: Any, harmless: Set[str]) -> object:
    if issubclass(type(value), torch.Tensor):
        return fingerprint(value)
    if is_array(value):
        return value.nbytes <= _MOST_BYTES and hash(value.tobytes())
    held = [(name, item if type(item) in ATOMS else id(item)) for name, item in contents(value) if name not in harmless]
    return _length(value), held
