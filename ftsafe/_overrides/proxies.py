"""What sits in an attribute while some thread overrides it.

A proxy sends each use to the calling thread's override, and everyone else to what the attribute held before.
It is in place only while a block needs it: a permanent one would break `func is torch.linspace` and pickling.
Once taken away it passes through for ever, so a table or an import that captured it meanwhile comes to no harm.

Overrides are keyed by proxy, not by attribute. If someone patches on top of a proxy and another block then
begins, that block gets a second proxy on top of theirs, and calls pass through all three in the order that
the stock library would give.
"""

from collections import Counter
from functools import WRAPPER_ASSIGNMENTS, update_wrapper
from types import FunctionType
from typing import Any

from ftsafe._process.fork import patching
from ftsafe._sync.request import WhileInUse, lookup

ABSENT: Any = object()
"""Stands for an attribute that the owner itself does not have."""

# CPython stops caching lookups on a class that has changed 1,000 times, which would slow every tensor method.
# So a descriptor that keeps coming back stays; unlike a function, it shows bystanders the original object.
_PLACEMENTS_BEFORE_STAYING = 50
_placements: Counter[tuple[int, str]] = Counter()
_NAMES = ("__module__", "__name__", "__qualname__", "__doc__")


class Proxy(WhileInUse):
    def __init__(self, owner: object, name: str, covered: Any) -> None:
        super().__init__()
        self.owner = owner
        self.name = name
        self.covered = covered
        self.is_retired = False
        # A function where one will do, because save-and-restore code that we know nothing about then saves
        # the proxy. Through a descriptor it would save, and later publish, one thread's override.
        is_method = isinstance(covered, FunctionType)
        self.placed = _Descriptor() if isinstance(owner, type) and not is_method else self._dispatcher()
        self.placed._ftsafe_proxy = self

    def put_in_place(self) -> None:
        if vars(self.owner).get(self.name) is not self.placed:
            with patching:
                setattr(self.owner, self.name, self.placed)

    def take_away(self) -> None:
        if isinstance(self.placed, _Descriptor):
            _placements[id(self.owner), self.name] += 1
            if _placements[id(self.owner), self.name] > _PLACEMENTS_BEFORE_STAYING:
                return
        self.is_retired = True
        if vars(self.owner).get(self.name) is not self.placed:
            return
        with patching:
            if self.covered is ABSENT:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.covered)

    def _dispatcher(self) -> Any:
        covered = self.covered

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            """Holds the place of the covered function's docstring."""
            return lookup(self, covered)(*args, **kwargs)

        return _named_like(dispatch, covered)


def _named_like(function: Any, model: Any) -> Any:
    """`update_wrapper`, on a copy that is born with the names: from 3.14t, storing one stops every thread."""
    names = {name: getattr(model, name, getattr(function, name)) for name in _NAMES}
    code = function.__code__.replace(co_qualname=names["__qualname__"])
    if function.__doc__ and isinstance(names["__doc__"], str):
        code = code.replace(co_consts=(names["__doc__"], *code.co_consts[1:]))
    namespace = {**function.__globals__, "__name__": names["__module__"]}
    twin = FunctionType(code, namespace, names["__name__"], None, function.__closure__)
    namespace["__name__"] = __name__  # dynamo looks for the globals in the module of this name
    right = {name for name, value in names.items() if getattr(twin, name) == value}
    return update_wrapper(twin, model, [name for name in WRAPPER_ASSIGNMENTS if name not in right])


class _Descriptor:
    _ftsafe_proxy: Proxy

    def __get__(self, instance: object, kind: type) -> Any:
        proxy: Any = self._ftsafe_proxy
        value = lookup(proxy, proxy.covered)
        if value is ABSENT:
            return getattr(super(proxy.owner, kind if instance is None else instance), proxy.name)
        return type(value).__get__(value, instance, kind) if hasattr(type(value), "__get__") else value


def proxy_behind(value: object) -> Proxy | None:
    proxy = vars(value).get("_ftsafe_proxy") if type(value) in (FunctionType, _Descriptor) else None
    return proxy if proxy is not None and proxy.placed is value else None  # `wraps` copies the mark


def unproxied(value: Any) -> Any:
    """Return what `value` stands in for, or `value` itself."""
    while (proxy := proxy_behind(value)) is not None:
        value = proxy.covered
    return value


def proxy_for(owner: object, name: str) -> Proxy:
    """Return the proxy for what the attribute holds now. Call it, and `use_for`, under `WhileInUse.lock`."""
    held = vars(owner).get(name, ABSENT)
    while (proxy := proxy_behind(held)) is not None and proxy.is_retired:  # someone saved it and put it back
        held = proxy.covered
    if proxy is not None and proxy.owner is owner and proxy.name == name and held is vars(owner)[name]:
        return proxy
    return Proxy(owner, name, held)
