"""`attention_backend` saves, sets and restores a class attribute that every attention layer reads.

Inside a block the choice goes to the thread's layer instead. The registry's getter stays wrapped, rather than being
replaced for each block, so that dynamo always traces the same function.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ftsafe.core.patch import Function, Patch, expect, mentions
from ftsafe.core.scope.layers import layer_with, lookup
from ftsafe.core.scope.thread_scope import ThreadScope
from ftsafe.scopes.eager import unless_compiling
from ftsafe.shims.settings import take_turns

_KEY = "attention backend"


def apply(module: ModuleType, patch: Patch) -> None:
    registry = module._AttentionBackendRegistry
    expect(registry, "get_active_backend", "_active_backend", "_backends")
    if "set_active_backend" not in mentions(module, "attention_backend"):
        take_turns(patch, module, "attention_backend", "attention_backend")
        patch.notes.append("this version stores the backend directly, so blocks take turns and bystanders see it")
        return
    patch.wrap(registry, "get_active_backend", _getting_own)
    patch.wrap(registry, "set_active_backend", unless_compiling(_setting_own))
    patch.reroute_context(module, "attention_backend", unless_compiling(_in_a_scope))


def _getting_own(stock: Function) -> Function:
    def get_active_backend(registry: Any) -> Any:
        own = lookup(_KEY)
        return stock(registry) if own is None else (own, registry._backends[own])

    return get_active_backend


def _setting_own(stock: Function) -> Function:
    def set_active_backend(registry: Any, backend: object) -> None:
        if (layer := layer_with(_KEY)) is None:
            stock(registry, backend)
        else:
            layer.values[_KEY] = backend

    return set_active_backend


def _in_a_scope(stock: Function) -> Function:
    @contextmanager
    def attention_backend(*args: Any, **kwargs: Any) -> Iterator[None]:
        with ThreadScope({_KEY: None}), stock(*args, **kwargs):
            yield

    return attention_backend
