"""A `patch` of one of torch's config modules is its request's own, as it is upstream from torch 2.12.

Every value that a user can set lives in one field of an entry, so that field looks in the request first.
"""

from collections.abc import Callable
from threading import get_ident
from types import ModuleType
from typing import Any

from ftsafe._errors import NotNeeded, ShimError
from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Function, Patch, expect, mentions
from ftsafe._sync import request
from ftsafe._sync.object_locks import locked
from ftsafe._torch import names
from ftsafe._torch.eager import never_compiled, unless_compiling

_FIELD = "user_override"
_TAKES_STORES = object()
"""In a scope, while its patch is being made: whatever is set now is the scope's."""
_PATCH = object()


def apply(torch: ModuleType, patch: Patch) -> None:
    configs = names.find(names.CONFIGS)
    entry = getattr(configs, names.CONFIG_ENTRY)
    is_local = "ContextVar" in str(entry.__annotations__[_FIELD])
    if is_local and names.CONFIG_OWN_IS_DIRTY in mentions(configs.ConfigModule, "get_hash"):
        raise NotNeeded("this version keeps the settings and their digest in context variables")
    expect(configs.ConfigModule, "get_hash", names.CONFIG_IS_DIRTY)
    patch.wrap(configs.ConfigModule, "get_hash", _hash)
    if is_local:
        return
    if _FIELD not in vars(entry):
        raise ShimError(f"a config entry's {_FIELD} has no default in this version")
    expect(configs.ConfigModule, "patch", "changes", "__setattr__")
    patch.set(entry, _FIELD, _Field(vars(entry)[_FIELD]))
    patch.wrap(configs.ConfigModule, "patch", unless_compiling(_patch))
    patch.wrap(configs.ConfigModule, names.CONFIG_PATCHER, _patcher)


class _Field:
    def __init__(self, default: object) -> None:
        self._default = default

    @never_compiled
    def __get__(self, entry: object, kind: type | None = None) -> Any:
        if entry is None:
            return self._default
        return request.lookup((_Field, id(entry)), vars(entry).get(_FIELD, self._default))

    @never_compiled
    def __set__(self, entry: object, value: object) -> None:
        key = _Field, id(entry)
        if (scope := request.block_with(_TAKES_STORES) or request.block_with(key)) is None:
            vars(entry)[_FIELD] = value
        else:
            scope.values[key] = value


def _scope_of(change: Callable[[], object]) -> Overrides:
    """Return an open scope that holds whatever `change` sets."""
    scope = Overrides({_TAKES_STORES: True, _PATCH: object()}).__enter__()
    try:
        change()
    except BaseException:
        scope.close()
        raise
    del scope.values[_TAKES_STORES]
    return scope


def _patch(stock: Function) -> Function:
    def patch(config: Any, /, *args: Any, **kwargs: Any) -> Any:
        block = stock(config, *args, **kwargs)
        scopes: list[Overrides] = []  # as a decorator, one block serves every thread

        def change() -> None:
            for name, value in block.changes.items():
                setattr(config, name, value)

        @never_compiled
        def enter(self: Any) -> None:
            for name in self.changes:
                getattr(config, name)  # an unknown name raises, and a mutable default is copied for the process
            scopes.append(_scope_of(change))

        @never_compiled
        def leave(self: Any, *exc_info: object) -> None:
            own = request.current()
            for scope in ([scope for scope in scopes.copy() if scope in own] or scopes)[-1:]:
                scopes.remove(scope)
                scope.close()

        kind = type(block)  # upstream makes a class for each call
        kind.__enter__, kind.__exit__ = enter, leave
        return block

    return patch


def _patcher(stock: Function) -> Function:
    def make_patcher(*args: Any, **kwargs: Any) -> Function:
        change = stock(*args, **kwargs)
        return never_compiled(lambda: _scope_of(change).close)

    return make_patcher


def _hash(stock: Function) -> Function:
    askers: dict[int, object] = {}

    def get_hash(config: Any, /, *args: Any, **kwargs: Any) -> Any:
        with locked(config, what="config.get_hash()"):
            if askers.get(id(config)) != (asker := (get_ident(), request.lookup(_PATCH))):
                askers[id(config)] = asker
                setattr(config, names.CONFIG_IS_DIRTY, True)  # the digest that it has kept is of another's settings
            return stock(config, *args, **kwargs)

    return get_hash
