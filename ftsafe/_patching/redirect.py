"""Send a function's calls elsewhere while it stays the same object.

Replacing an attribute misses `from x import y` aliases, bound methods and decorators that were applied
earlier. Swapping the function's `__code__` reaches them all, and keeps identity and pickling intact.
Assumed atomic: one store to `__code__` or to `Redirect.target`. A call that is running keeps its code.
"""

from __future__ import annotations

import sys
from types import CellType, CodeType, FunctionType

from ftsafe._process.fork import LeafLock

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_CO_VARARGS, _CO_VARKEYWORDS, _CO_GENERATOR, _CO_COROUTINE = (
    0x4,
    0x8,
    0x20,
    0x80,
)  # as in inspect, which is slow to import
_PARAMETER = "_ftsafe_redirect_"
_lock = LeafLock()
_codes: dict[str, CodeType] = {}


class Redirect:
    """While open, `function(...)` calls `target(...)`. `original` behaves as the function did before.

    `lets_go` is for a function that drops an argument on purpose, as `Future.result` does so that its exception's
    traceback makes no cycle. The frame in between then keeps no positional argument either.
    """

    def __init__(self, function: FunctionType, *, lets_go: bool = False) -> None:
        self.function = function
        self._lets_go = lets_go
        self.original = clone(function)
        self.target: Callable[..., Any] = self.original
        self._is_open = False
        self._trampolines: dict[str, CodeType] = {}  # by parameter, which depends on how many redirects lie below

    def open(self, target: Callable[..., Any]) -> None:
        with _lock:
            self.target, self._is_open = target, True
            if self not in (below := _redirects_on(self.function)):
                # Those that lie on another's original come and go, and have parameters of their own.
                self._link(f"{_PARAMETER}{sum(each.function is self.function for each in below)}")

    def close(self) -> None:
        """Pass calls through from now on, and give the code back unless another redirect lies on top."""
        with _lock:
            self.target, self._is_open = self.original, False
            while (top := redirect_of(self.function)) is not None and not top._is_open:
                if (inner := redirect_of(top.original)) is not None and inner.function is top.original:
                    break  # that code needs the original's own defaults
                _set_code(self.function, top.original.__code__)
                if vars(self.function).get("__wrapped__") is top.original:
                    del vars(self.function)["__wrapped__"]

    def _link(self, parameter: str) -> None:
        # The function keeps its own globals and closure, so the redirect travels as the default of a keyword
        # parameter, which dynamo can follow too. The default stays afterwards: a call may be about to read it.
        function, defaults = self.function, self.function.__kwdefaults__ or {}
        if defaults.get(parameter) is not self:
            function.__kwdefaults__ = {**defaults, parameter: self}
        if redirect_of(function):  # the original is about to be another redirect's trampoline
            self.original.__kwdefaults__ = function.__kwdefaults__
        _set_code(self.original, function.__code__)
        # inspect follows __wrapped__, so signatures and source stay upstream's.
        vars(function).setdefault("__wrapped__", self.original)
        if parameter not in self._trampolines:
            code = unredirected(function).__code__
            self._trampolines[parameter] = forwarding_code(code, parameter, code.co_freevars, lets_go=self._lets_go)
        _set_code(function, self._trampolines[parameter])


def _set_code(function: FunctionType, code: CodeType) -> None:
    function.__code__ = code
    # dynamo (torch 2.11, 2.12) remembers a traced function's parameters by the function, not by its code.
    getattr(sys.modules.get("torch._dynamo.variables.functions"), "_spec_cache", {}).pop(function, None)


def redirect_of(function: FunctionType) -> Redirect | None:
    """Return the redirect that a call of `function` takes first."""
    code = function.__code__
    parameter = code.co_varnames[code.co_argcount] if code.co_kwonlyargcount else ""
    return (function.__kwdefaults__ or {}).get(parameter) if parameter.startswith(_PARAMETER) else None


def _redirects_on(function: FunctionType) -> list[Redirect]:
    redirect = redirect_of(function)
    return [] if redirect is None else [redirect, *_redirects_on(redirect.original)]


def unredirected(function: FunctionType) -> FunctionType:
    """Return a function with the code that `function` had before any redirect."""
    while (redirect := redirect_of(function)) is not None:
        function = redirect.original
    return function


def clone(
    function: FunctionType,
    code: CodeType | None = None,
    namespace: dict[str, Any] | None = None,
    closure: tuple[CellType, ...] | None = None,
) -> FunctionType:
    """Copy a function, optionally with other code, globals or closure."""
    twin = FunctionType(
        code or function.__code__,
        function.__globals__ if namespace is None else namespace,
        function.__name__,
        function.__defaults__,
        closure or function.__closure__,
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    for name in ("__qualname__", "__module__", "__doc__"):
        setattr(twin, name, getattr(function, name))
    # From 3.14 annotations are computed on demand, and computing them early can fail.
    lazy = getattr(function, "__annotate__", None)
    setattr(twin, *(("__annotate__", lazy) if lazy else ("__annotations__", function.__annotations__)))
    if parameters := getattr(function, "__type_params__", None):
        setattr(twin, "__type_params__", parameters)  # noqa: B010 (from Python 3.12)
    vars(twin).update(vars(function))
    return twin


def forwarding_code(
    code: CodeType, link: str, free_variables: tuple[str, ...], by_name: bool = False, lets_go: bool = False
) -> CodeType:
    """Return code that takes the arguments that `code` takes, and passes them to `link.target`.

    `link` is one of `free_variables`, or else a new keyword parameter. The other parameters are the same because dynamo
    reads them from the code object, so the target gets defaults filled in. It gets by position each argument that can
    go by position or, with `by_name`, only the first and those that must.
    """
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    star = [f"*{next(names)}"] if code.co_flags & _CO_VARARGS else []
    stars = [f"**{next(names)}"] if code.co_flags & _CO_VARKEYWORDS else []

    unnamed = max(code.co_posonlyargcount, 1) if by_name and not star else len(positional)
    named = [f"{name}={name}" for name in (*positional[unnamed:], *keywords)]
    passed = [f"({name}, {name} := None)[0]" if lets_go else name for name in positional[:unnamed]]
    call = f"{link}.target({', '.join([*passed, *star, *named, *stars])})"
    if code.co_posonlyargcount:
        positional.insert(code.co_posonlyargcount, "/")
    if link not in free_variables:
        keywords.insert(0, link)
    signature = ", ".join([*positional, *(star or ["*"] * bool(keywords)), *keywords, *stars])
    body = f"(yield from {call})" if code.co_flags & _CO_GENERATOR else call
    body = f"await {call}" if code.co_flags & _CO_COROUTINE else body
    # A new object each time, since dynamo keeps what it has compiled on the code.
    return _compiled(signature, body, free_variables).replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _compiled(signature: str, body: str, free_variables: tuple[str, ...]) -> CodeType:
    source = (
        f"def outer({', '.join(free_variables)}):\n"
        f" {'async ' * body.startswith('await ')}def trampoline({signature}):\n"
        f"  {'nonlocal ' + ', '.join(free_variables) if free_variables else 'pass'}\n"
        f"  return {body}\n"
        " return trampoline"
    )
    if source not in _codes:
        namespace: dict[str, Any] = {}
        exec(compile(source, "<ftsafe route>", "exec"), namespace)
        _codes[source] = namespace["outer"](*free_variables).__code__
    return _codes[source]
