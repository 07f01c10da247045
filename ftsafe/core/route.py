"""Send a function's calls elsewhere while it stays the same object.

Replacing an attribute misses `from x import y` aliases, bound methods and decorators that were applied
earlier. Swapping the function's `__code__` reaches them all, and keeps identity and pickling intact.
Assumed atomic: one store to `__code__` or to `Route.target`. A call that is running keeps its code.
"""

from collections.abc import Callable
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from ftsafe.core.fork import LeafLock

_CO_GENERATOR = 0x20
_PLACEHOLDER = "the route"
_lock = LeafLock()


class Route:
    """While open, `function(...)` calls `target(...)`. `original` behaves as the function did before."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.original = clone(function)
        self.target: Callable[..., Any] = self.original
        self._detour = _detour_code(function.__code__, self)
        self._is_open = False

    def open(self, target: Callable[..., Any]) -> None:
        with _lock:
            self.target, self._is_open = target, True
            if not self._is_linked():
                self.original.__code__ = self.function.__code__
                # inspect follows __wrapped__, so signatures and source stay upstream's.
                vars(self.function).setdefault("__wrapped__", self.original)
                self.function.__code__ = self._detour

    def close(self) -> None:
        """Pass calls through from now on, and give the code back unless another route lies on top."""
        with _lock:
            self.target, self._is_open = self.original, False
            while (top := route_of(self.function.__code__)) is not None and not top._is_open:
                self.function.__code__ = top.original.__code__
                if vars(self.function).get("__wrapped__") is top.original:
                    del vars(self.function)["__wrapped__"]

    def _is_linked(self) -> bool:
        route = route_of(self.function.__code__)
        while route is not None and route is not self:
            route = route_of(route.original.__code__)
        return route is self


def route_of(code: CodeType) -> Route | None:
    """Return the route whose detour `code` is."""
    return next((constant for constant in code.co_consts if isinstance(constant, Route)), None)


def unrouted(function: FunctionType) -> FunctionType:
    """Return a function with the code that `function` had before any route."""
    while (route := route_of(function.__code__)) is not None:
        function = route.original
    return function


def clone(
    function: FunctionType, code: CodeType | None = None, namespace: dict[str, Any] | None = None
) -> FunctionType:
    """Copy a function, optionally with other code or other globals."""
    twin = FunctionType(
        code or function.__code__,
        function.__globals__ if namespace is None else namespace,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    for name in ("__qualname__", "__module__", "__doc__"):
        setattr(twin, name, getattr(function, name))
    # From 3.14 annotations are computed on demand, and computing them early can fail.
    lazy = getattr(function, "__annotate__", None)
    setattr(twin, *(("__annotate__", lazy) if lazy else ("__annotations__", function.__annotations__)))
    vars(twin).update(vars(function))
    return twin


def _detour_code(like: CodeType, route: Route) -> CodeType:
    # The function keeps its own globals and closure, so the route can only travel as a constant.
    template = _template(len(like.co_freevars), bool(like.co_flags & _CO_GENERATOR))
    constants = tuple(route if constant == _PLACEHOLDER else constant for constant in template.co_consts)
    return template.replace(co_consts=constants, co_name=like.co_name, co_qualname=like.co_qualname)


@cache
def _template(free_variables: int, is_generator: bool) -> CodeType:
    """Code that forwards its arguments. Python insists on as many free variables, and the same kind, as it replaces."""
    cells = [f"cell{number}" for number in range(free_variables)]
    call = f"{_PLACEHOLDER!r}.target(*args, **kwargs)"
    source = (
        f"def outer({', '.join(cells)}):\n"
        " def detour(*args, **kwargs):\n"
        f"  {'nonlocal ' + ', '.join(cells) if cells else 'pass'}\n"
        f"  return {f'(yield from {call})' if is_generator else call}\n"
        " return detour"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, "<ftsafe route>", "exec"), namespace)
    code: CodeType = namespace["outer"](*cells).__code__
    return code
