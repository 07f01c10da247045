"""Python's and numpy's global generators, made private to a block from the moment that it seeds them.

Their functions are methods of one hidden instance, bound at import, and programs import them by name. So each module
that holds one, under whatever name, has it overridden by the same method of the block's own generator.
"""

import random
import sys
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.proxies import unproxied
from ftsafe._process.fork import ForkAware
from ftsafe._sync.request import block_with

_KEY = "private host generators"
_NUMPY_SYNONYMS = {"sample": "random_sample", "ranf": "random_sample"}


_Search = tuple[list[int], list[dict[str, Any]], list[int], list[tuple[ModuleType, str, str]]]
"""The ids of all modules, their namespaces and the sizes of those, and what was found in them."""


def _namespace_of(module: ModuleType) -> dict[str, Any]:
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")  # a lazy module would load itself
    return namespace


class _Source:
    """One library's global generator."""

    def __init__(self, module: ModuleType, methods: dict[str, str], make: Callable[[], Any]) -> None:
        self.module, self.make = module, make
        self._functions = {name: unproxied(vars(module)[name]) for name in methods}
        self._methods = {id(function): methods[name] for name, function in self._functions.items()}
        self._kinds = {FunctionType, BuiltinFunctionType, MethodType, *map(type, self._functions.values())}
        self._found: dict[str, tuple[tuple[int, int], list[tuple[str, str]]]] = {}
        self._last: _Search = [], [], [], []

    def holders(self) -> list[tuple[ModuleType, str, str]]:
        """Return each module and name that holds one of the functions, with the method that it stands for."""
        modules, (ids, namespaces, sizes, found) = sys.modules.copy(), self._last
        if ids != list(map(id, modules.values())) or sizes != list(map(len, namespaces)):
            self._last = _, _, _, found = self._search(modules)
        return [each for each in found if self._method_of(_namespace_of(each[0]).get(each[1])) == each[2]]

    def _search(self, modules: dict[str, Any]) -> "_Search":
        found, namespaces, sizes = [], [], []
        for module_name, module in modules.items():
            if issubclass(type(module), ModuleType) and module_name != "torch":
                namespaces.append(namespace := _namespace_of(module))
                sizes.append(len(namespace))
                state, names = self._found.get(module_name, (None, []))
                if state != (id(namespace), len(namespace)):
                    values = [(name, value) for name, value in namespace.copy().items() if type(value) in self._kinds]
                    names = [(name, method) for name, value in values if (method := self._method_of(value))]
                    self._found[module_name] = (id(namespace), len(namespace)), names
                found += [(module, name, method) for name, method in names]
        return list(map(id, modules.values())), namespaces, sizes, found

    def _method_of(self, value: object) -> str | None:
        return self._methods.get(id(unproxied(value)))


class _Generators(ForkAware):
    def __init__(self) -> None:
        self.by_source: dict[_Source, Any] = {}
        super().__init__()

    def after_fork(self) -> None:
        if (own := self.by_source.get(_python)) is not None:
            own.seed()  # as Python does to the global one, and numpy does not


_python = _Source(random, {name: name for name in random.__all__ if hasattr(random.Random, name)}, random.Random)
_sources = {"random": _python}


def private_once_seeded(scope: Overrides) -> None:
    scope.values[_KEY] = _Generators()
    for library in filter(sys.modules.__contains__, ("random", "numpy")):
        scope.override(_source(library).module, "seed", partial(_seed, library))


def _source(library: str) -> _Source:
    return _sources.get(library) or _sources.setdefault(library, _numpy())


def new_generator(library: str) -> Any:
    return _source(library).make()


def put_in_place(scope: Overrides, library: str, own: Any, *, but_for: str = "") -> None:
    """Have the scope's request call the methods of `own` wherever it names a function of the global generator."""
    source = _source(library)
    for module, name, method in source.holders():
        if method != but_for:
            scope.override(module, name, getattr(own, method))
    if source is not _python:
        scope.override(source.module.mtrand, "_rand", own)  # where scikit-learn and SciPy look for it


def _numpy() -> _Source:
    from numpy import random as numpy_random

    kind = numpy_random.RandomState
    methods = {name: name for name in numpy_random.__all__ if hasattr(kind, name)} | _NUMPY_SYNONYMS
    return _Source(numpy_random, methods, kind)


def _seed(library: str, *args: Any, **kwargs: Any) -> None:
    scope = block_with(_KEY)
    if not isinstance(scope, Overrides):  # another thread has just closed it
        return
    (own := new_generator(library)).seed(*args, **kwargs)
    scope.values[_KEY].by_source[_source(library)] = own
    put_in_place(scope, library, own)
