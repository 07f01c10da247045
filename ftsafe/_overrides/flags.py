"""Per-request values for a module's flags and classes, where a dispatching function cannot stand in.

The module's own value is never written. While some request overrides it, both kinds of reader are redirected:

- `module.FLAG` from outside, by giving the module a subclass with `__getattribute__`. A property would stop
  firing once the interpreter had specialised the call site.
- `FLAG` in the module's own functions, by redirecting each to a twin whose globals look in the request's overrides.
  A function that is already running when the block begins keeps reading the module's own value.
"""

from collections.abc import Iterator
from dis import get_instructions
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

from ftsafe._overrides.proxies import ABSENT
from ftsafe._patching.patch import names_in
from ftsafe._patching.redirect import Redirect, clone, unredirected
from ftsafe._sync.request import Block, WhileInUse, block_with, lookup

_CACHED_FUNCTION = type(cache(print))


def flag_key(owner: object, name: str) -> tuple[int, str]:
    return id(owner), name


def redirect_readers(module: ModuleType, name: str, block: Block) -> None:
    """Let `name` be overridden per request until `block` closes."""
    if module.__name__ == "torch":
        raise TypeError(f"torch.{name} cannot be scoped: it would slow every `torch.` in the process")
    for redirection in _redirections(module, name):
        redirection.use_for(block)


class _OutsideReaders(WhileInUse):
    def __init__(self, module: ModuleType) -> None:
        super().__init__()
        self._module = module
        self._own_class = type(module)
        self._scoped_class = _scoped_subclass(cast(Any, self._own_class))

    def put_in_place(self) -> None:
        self._module.__class__ = self._scoped_class

    def take_away(self) -> None:
        if type(self._module) is self._scoped_class:
            self._module.__class__ = self._own_class


@cache
def _scoped_subclass(base: Any) -> Any:
    def __getattribute__(module: ModuleType, name: str) -> Any:
        value = lookup(flag_key(module, name), ABSENT)
        return base.__getattribute__(module, name) if value is ABSENT else value

    def __setattr__(module: ModuleType, name: str, value: object) -> None:
        # Code inside the block that saves and restores the flag must not publish the block's value.
        if (block := block_with(key := flag_key(module, name))) is None:
            base.__setattr__(module, name, value)
        else:
            block.values[key] = value

    return type(base.__name__, (base,), {"__getattribute__": __getattribute__, "__setattr__": __setattr__})


class _RequestGlobals(dict[str, Any]):
    """Globals that hold nothing, so that every read comes to `__missing__`."""

    def __init__(self, module: ModuleType) -> None:
        # The interpreter reads these few straight from the dict, for imports and warnings.
        super().__init__({name: value for name, value in vars(module).items() if name.startswith("__")})
        self._module = module
        self._namespace = vars(module)

    def __missing__(self, name: str) -> Any:
        value = lookup(flag_key(self._module, name), ABSENT)
        return self._namespace[name] if value is ABSENT else value


class _InsideReader(WhileInUse):
    def __init__(self, function: FunctionType, module: ModuleType) -> None:
        super().__init__()
        self._function = function
        self._redirect = Redirect(unredirected(function))
        self._twin = clone(unredirected(function), namespace=_RequestGlobals(module))

    def put_in_place(self) -> None:
        # A shim's redirect on the same function must stay in front, and may have come or gone since last time.
        if self._redirect.function is not unredirected(self._function):
            self._redirect = Redirect(unredirected(self._function))
        self._redirect.open(self._twin)

    def take_away(self) -> None:
        self._redirect.close()


_by_reader: dict[object, WhileInUse] = {}  # one each, however many flags it reads


@cache
def _redirections(module: ModuleType, name: str) -> list[WhileInUse]:
    functions = functions_of(module)
    readers = [function for function in functions if _only_reads(unredirected(function).__code__, name)]
    with WhileInUse.lock:
        if module not in _by_reader:
            _by_reader[module] = _OutsideReaders(module)
        for function in readers:
            if function not in _by_reader:
                _by_reader[function] = _InsideReader(function, module)
    return [_by_reader[reader] for reader in (module, *readers)]


def _only_reads(code: CodeType, name: str) -> bool:
    """A twin's stores to globals would be lost, so a function that makes any is left alone."""
    return _reads(code, name) and not globals_stored_by(code)


def unreachable_readers(module: ModuleType, name: str) -> set[str]:
    """Return the names of the module's functions that read `name` and cannot be shown an override of it."""
    codes = [unredirected(function).__code__ for function in functions_of(module)]
    return {code.co_qualname for code in codes if _reads(code, name) and globals_stored_by(code)}


def globals_stored_by(code: CodeType) -> set[str]:
    return _globals_in(code, "STORE_GLOBAL")


def _reads(code: CodeType, name: str) -> bool:
    return name in names_in(code) and name in _globals_in(code, "LOAD_GLOBAL")


def _globals_in(code: CodeType, opname: str) -> set[str]:
    return {step.argval for inner in _with_nested(code) for step in get_instructions(inner) if step.opname == opname}


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def functions_of(module: ModuleType) -> Iterator[FunctionType]:
    """Yield the functions and methods that `module` defines, looking through decorators."""
    return _functions_in(module, vars(module), set())


def _functions_in(module: ModuleType, namespace: Any, seen: set[int]) -> Iterator[FunctionType]:
    pending = list(namespace.copy().values())
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)  # isinstance would ask lazy proxies for their __class__
        if kind is FunctionType:
            if value.__globals__ is vars(module):
                yield value
            pending.append(vars(unredirected(value)).get("__wrapped__"))
        elif issubclass(kind, classmethod | staticmethod):
            pending.append(value.__func__)
        elif issubclass(kind, _CACHED_FUNCTION):
            pending.append(value.__wrapped__)
        elif issubclass(kind, property):
            pending += [value.fget, value.fset]
        elif issubclass(kind, type) and vars(value).get("__module__") == module.__name__:
            yield from _functions_in(module, vars(value), seen)
