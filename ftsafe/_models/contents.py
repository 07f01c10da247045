"""Which objects can be parts of a shared object, and what each one holds. Nothing here runs the program's own code."""

import io
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from enum import Enum, IntEnum, auto
from functools import partial
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any
from weakref import ReferenceType

import torch
from torch.nn import Module

from ftsafe._code.reach import enclosed_by
from ftsafe._code.resolver import is_array, own_attributes, slot_value
from ftsafe._libraries import home_of_class, is_third_party
from ftsafe._models import facts
from ftsafe._patching.side_table import SideTable
from ftsafe._process.interrupts import pass_on_interruption, suppress
from ftsafe._torch.tensors import memory_of

ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
MADE_FOR_THREADS = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore, threading.Event),
    *(threading.Barrier, threading.Thread, threading.local, queue.Queue, queue.SimpleQueue, logging.Logger, io.IOBase),
    *(type, ModuleType, torch.Stream, Executor, Future, ContextVar),
)
_NOT_PARTS = (*MADE_FOR_THREADS, *ATOMS, ReferenceType, Enum, range, slice, property, classmethod, staticmethod)
_THREAD_SAFE_PACKAGES = ("logging", "multiprocessing", "asyncio", "socket", "tqdm")


class Sort(IntEnum):
    NOT_A_PART = 0
    FUNCTION = auto()
    """It is no part, but its code may run, and what it is bound to is a part."""
    MODULE = auto()
    HELPER = auto()
    CONTAINER = auto()
    MEMORY = auto()
    """A tensor, an array or a view of one."""


_sorts = SideTable(lambda: Sort.NOT_A_PART)


def sort_of(kind: type) -> Sort:
    if (sort := _sorts.get(kind)) is None:
        sort = _sorts.setdefault(kind, _sort_of(kind))
    return sort


def _sort_of(kind: type) -> Sort:
    if issubclass(kind, Module):
        return Sort.MODULE
    if issubclass(kind, (torch.Tensor, memoryview)) or any(base.__name__ == "ndarray" for base in kind.__mro__):
        return Sort.MEMORY
    if issubclass(kind, (FunctionType, BuiltinFunctionType, MethodType, partial)):
        return Sort.FUNCTION
    is_thread_safe = any(home_of_class(base).partition(".")[0] in _THREAD_SAFE_PACKAGES for base in kind.__mro__)
    if kind is object or issubclass(kind, _NOT_PARTS) or is_thread_safe or facts.has_base(kind, facts.not_parts):
        return Sort.NOT_A_PART
    return Sort.CONTAINER if issubclass(kind, _CONTAINERS) else Sort.HELPER


def can_be_a_part(value: object) -> bool:
    return sort_of(type(value)) > Sort.FUNCTION


def is_data(value: object) -> bool:
    """Data goes by the name of the attribute that holds it."""
    return sort_of(type(value)) >= Sort.CONTAINER


def key_of(value: Any) -> int:
    """Return an object's id. Views of one tensor or array have the same."""
    if type(value) is torch.Tensor:
        return memory_of(value)
    if sort_of(type(value)) is not Sort.MEMORY:
        return id(value)
    with suppress(ValueError):  # a memoryview that has been released
        while (base := value.obj if type(value) is memoryview else value.base if is_array(value) else None) is not None:
            value = base
    return memory_of(value) if issubclass(type(value), torch.Tensor) else id(value)


def length_of(container: Any) -> int:
    base: Any = next(base for base in _CONTAINERS if issubclass(type(container), base))
    return int(base.__len__(container))


def items_of(container: Any, last: int | None = None) -> list[Any]:
    """Return a container's items or, if it keeps them in order, perhaps only the `last` that were added."""
    return _listed(container, dict.values, last)


def entries_of(container: Any, last: int | None = None) -> list[tuple[Any, Any]]:
    """`items_of`, each with its key or position."""
    if issubclass(type(container), dict):
        return _listed(container, dict.items, last)
    items = items_of(container, last)
    return list(enumerate(items, length_of(container) - len(items)))


def _listed(container: Any, view: Callable[[Any], Any], last: int | None) -> list[Any]:
    base: Any = next(base for base in _CONTAINERS if issubclass(type(container), base))
    while True:
        try:
            if last is None or base in (set, frozenset):
                return list(view(container) if base is dict else base.__iter__(container))
            if base is tuple:
                return list(tuple.__getitem__(container, slice(-last, None)))
            return list(islice(reversed(view(container)) if base is dict else base.__reversed__(container), last))[::-1]
        except RuntimeError as error:  # another thread has changed it
            pass_on_interruption(error)


def attributes_in(holder: Any) -> Iterable[tuple[str, Any]]:
    """Return the attributes of an object that is not a module, or what a function is bound to."""
    kind = type(holder)
    if kind in _CONTAINERS:
        return ()
    if kind is FunctionType:  # a closure often has the whole program in it, so only its data counts
        enclosed = enclosed_by(holder).items() if is_third_party(holder.__module__) else ()
        return [(name, value) for name, value in enclosed if is_data(value)]
    if kind in (MethodType, BuiltinFunctionType):
        return [("__self__", holder.__self__), *[("__func__", holder.__func__) for _ in range(kind is MethodType)]]
    state = own_attributes(holder)
    if issubclass(kind, type):
        return [
            item for item in state.copy().items() if not item[0].startswith(("__", "_abc_")) and can_be_a_part(item[1])
        ]
    found = [item for item in dict.copy(state).items() if type(item[1]) not in ATOMS and type(item[0]) is str]
    for base in kind.__mro__:
        if base is partial or "__slots__" in vars(base):
            slots = [item for item in vars(base).copy().items() if type(item[1]) is MemberDescriptorType]
            found += [(name, slot_value(holder, slot)) for name, slot in slots if not name.startswith("__")]
    return found
