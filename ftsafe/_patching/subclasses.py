"""Wrap methods in a class and all its subclasses, those defined later included.

These classes are the user's, so a wrapper must pass for the method wherever a program looks. It has the method's
parameters, defaults, globals and closure, which is where `inspect`, dynamo and TorchScript read them. Pickled by value,
as dill and cloudpickle do with a script's classes, it takes none of ftsafe's state along. Classes are held weakly.
"""

import sys
from collections.abc import Callable, Collection
from functools import partial
from importlib import import_module
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from operator import methodcaller
from types import CellType, FunctionType, SimpleNamespace
from typing import Any
from weakref import WeakSet, ref

from ftsafe._patching.patch import Function, Patch
from ftsafe._patching.redirect import clone, forwarding_code
from ftsafe._process.fork import patching
from ftsafe._process.interrupts import pass_on_interruption

Choice = Callable[[type, str, FunctionType], Function | None]
"""Given a method's class, name and function, returns what to call in its place, or None to leave it alone."""

_LINK = "_ftsafe_link"
_RESUMABLE = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_hierarchies: dict[str, "_Hierarchy"] = {}


def wrap_in_subclasses(
    patch: Patch,
    base: type,
    choose: Choice,
    leave_out: Collection[type],
    *,
    by_name: bool = False,
    mark: Callable[[Any], Any] = lambda wrapper: wrapper,
    generators: bool = False,
    purpose: str = "",
) -> None:
    """Wrap the chosen methods of `base`, its subclasses and their mixins, until `patch` is undone.

    A replacement gets its arguments as `forwarding_code` says, and `mark` decorates each wrapper. Coroutines are left
    alone, since their bodies run after the call has returned, and so are generators unless they are asked for.
    `purpose` tells two uses on one `base` apart.
    """

    def if_picklable(kind: type, name: str, method: FunctionType) -> Function | None:
        # pickle could find a borrowed function's wrapper only through its class, and cannot find a local class.
        return None if "<" in kind.__qualname__ and "<" not in method.__qualname__ else choose(kind, name, method)

    hierarchy = _Hierarchy(
        base, if_picklable, leave_out, lambda kind, link: mark(_wrapper(kind, link, by_name)), generators
    )
    hierarchy.name += purpose
    own_hook = vars(base).get("__init_subclass__")

    def init_subclass(kind: type, /, **options: Any) -> None:
        if own_hook is None:
            super(base, kind).__init_subclass__(**options)  # type: ignore[arg-type]
        else:
            own_hook.__func__(kind, **options)
        hierarchy.visit(kind)

    _hierarchies[hierarchy.name] = hierarchy
    patch.on_undo(hierarchy.undo)
    patch.set(base, "__init_subclass__", classmethod(init_subclass))
    existing = [base]
    for kind in existing:
        hierarchy.visit(kind)
        existing += type.__subclasses__(kind)


def wrapper_of_classes(base: type, choose: Choice, mark: Callable[[Any], Any]) -> Callable[[type], None]:
    """Return a function that wraps the chosen methods and generators of a class and its bases, for good."""
    hierarchy = _Hierarchy(base, choose, (object,), lambda kind, link: mark(_wrapper(kind, link, False)), True)
    _hierarchies[hierarchy.name] = hierarchy
    return hierarchy.visit


class _Hierarchy:
    def __init__(
        self, base: type, choose: Choice, leave_out: Collection[type], wrap: Function, generators: bool
    ) -> None:
        self._left_alone = _RESUMABLE & ~CO_GENERATOR if generators else _RESUMABLE
        self.name, self.base = f"{base.__module__}.{base.__qualname__}", base
        self._choose, self._leave_out, self._wrap = choose, leave_out, wrap
        self._visited: dict[int, ref[type]] = {}
        self._links: WeakSet[_Link] = WeakSet()
        self._is_undone = False

    def visit(self, kind: type) -> None:
        for holder in reversed(kind.__mro__):
            if holder not in self._leave_out and (key := id(holder)) not in self._visited:
                mark = ref(holder, partial(self._visited.pop, key))
                if self._visited.setdefault(key, mark) is mark:
                    self._wrap_methods(holder)

    def link(self, kind: type, name: str, method: FunctionType) -> "_Link | None":
        target = self._choose(kind, name, method)
        with patching:
            if target is None or self._is_undone:
                return None
            self._links.add(link := _Link(self.name, name, method, target))
            return link

    def undo(self) -> None:
        """Pass calls through, and put each method back unless somebody has replaced its wrapper meanwhile."""
        with patching:
            self._is_undone = True
            _hierarchies.pop(self.name, None)
            for link in self._links:
                link.target = link.method
            for kind in filter(None, [reference() for reference in self._visited.copy().values()]):
                for name, value in vars(kind).copy().items():
                    while (found := _link_of(value)) and found.target is found.method:
                        type.__setattr__(kind, name, value := found.method)

    def _wrap_methods(self, kind: type) -> None:
        left = {}
        for name, method in vars(kind).copy().items():
            if type(method) is not FunctionType or method.__code__.co_flags & self._left_alone:
                continue
            if _link_of(method) not in self._links and (link := self.link(kind, name, method)):
                _store(kind, name, self._wrap(kind, link))
            elif name != method.__name__:
                left[name] = method
        # An alias must stay the function that pickle finds under its name.
        for name, method in left.items():
            for wrapper in (vars(base).get(method.__name__) for base in kind.__mro__):
                if (found := _link_of(wrapper)) and found.method is method:
                    _store(kind, name, wrapper)


def _store(kind: type, name: str, wrapper: object) -> None:
    with patching:
        type.__setattr__(kind, name, wrapper)  # a metaclass may count or refuse assignments


class _Link:
    """A wrapper's way to its replacement."""

    def __init__(self, hierarchy: str, name: str, method: FunctionType, target: Function) -> None:
        self.hierarchy, self.name, self.method, self.target = hierarchy, name, method, target

    def __reduce__(self) -> tuple[Any, ...]:
        """Load through `_relink` in a process that has this module, and elsewhere as a plain way to the method."""
        modules = _Result(getattr, _Result(import_module, sys.__name__), "modules")
        make = _Result(getattr, _Result(methodcaller("get", __name__), modules), _relink.__name__, SimpleNamespace)
        return methodcaller("__call__", hierarchy=self.hierarchy, name=self.name, target=self.method), (make,)


class _Result:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Function, *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _relink(hierarchy: str, name: str, target: FunctionType) -> _Link:
    found = _hierarchies.get(hierarchy)
    return (found and found.link(found.base, name, target)) or _Link(hierarchy, name, target, target)


def _wrapper(kind: type, link: _Link, by_name: bool) -> FunctionType:
    method = link.method
    cells = dict(zip(method.__code__.co_freevars, method.__closure__ or (), strict=True))
    cells[_LINK] = CellType(link)
    code = forwarding_code(method.__code__, _LINK, tuple(cells), by_name)
    wrapper = clone(method, code, closure=tuple(cells[variable] for variable in code.co_freevars))
    vars(wrapper)["__wrapped__"] = method
    place = f"{kind.__qualname__}.{link.name}"
    if method.__qualname__ != place and "<" not in method.__qualname__:
        # pickle finds a function by these, and a function borrowed from elsewhere is still the unwrapped one there.
        wrapper.__module__, wrapper.__qualname__ = kind.__module__, place
    return wrapper


def _link_of(function: Any) -> _Link | None:
    if type(function) is not FunctionType or _LINK not in (variables := function.__code__.co_freevars):
        return None
    try:
        link = (function.__closure__ or ())[variables.index(_LINK)].cell_contents
    except ValueError as error:  # a pickler fills in cells last
        pass_on_interruption(error)
        return None
    return link if isinstance(link, _Link) else None


def is_wrapped(method: object) -> bool:
    return _link_of(method) is not None
