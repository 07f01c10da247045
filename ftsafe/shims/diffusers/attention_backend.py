"""`attention_backend` saves, sets and restores a class attribute that every attention layer reads.

Inside a block the choice goes to the request's override instead. The registry's getter stays wrapped, rather than being
replaced for each block, so that dynamo always traces the same function.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Function, Patch, expect, mentions
from ftsafe._patching.redirect import clone, unredirected
from ftsafe._sync.request import block_with, lookup
from ftsafe._torch.eager import unless_compiling

_KEY = "attention backend"
_REGISTRY = "_AttentionBackendRegistry"


def apply(module: ModuleType, patch: Patch) -> None:
    registry = getattr(module, _REGISTRY)
    expect(registry, "get_active_backend", "_active_backend", "_backends")
    patch.wrap(registry, "get_active_backend", _getting_own)
    if "set_active_backend" in mentions(module, "attention_backend"):
        patch.wrap(registry, "set_active_backend", unless_compiling(_setting_own))
        patch.redirect_context(module, "attention_backend", unless_compiling(_in_a_scope))
    else:
        expect(module, "attention_backend", _REGISTRY, "_active_backend")
        patch.redirect_context(module, "attention_backend", unless_compiling(_on_a_copy_of_the_registry))


def _getting_own(stock: Function) -> Function:
    def get_active_backend(registry: Any, *args: Any, **kwargs: Any) -> Any:
        own = lookup(_KEY)
        return stock(registry, *args, **kwargs) if own is None else (own, registry._backends[own])

    return get_active_backend


def _setting_own(stock: Function) -> Function:
    def set_active_backend(registry: Any, backend: object, *args: Any, **kwargs: Any) -> None:
        if (block := block_with(_KEY)) is None:
            stock(registry, backend, *args, **kwargs)
        else:
            block.values[_KEY] = backend

    return set_active_backend


def _in_a_scope(stock: Function) -> Function:
    @contextmanager
    def attention_backend(*args: Any, **kwargs: Any) -> Iterator[None]:
        with Overrides({_KEY: None}), stock(*args, **kwargs):
            yield

    return attention_backend


def _on_a_copy_of_the_registry(stock: Any) -> Function:
    """For diffusers 0.35, which has no setter. A proxy there would be a descriptor, which dynamo cannot read."""
    body = unredirected(stock.__wrapped__)

    @contextmanager
    def attention_backend(*args: Any, **kwargs: Any) -> Iterator[None]:
        copy = SimpleNamespace(**vars(body.__globals__[_REGISTRY]))
        block = contextmanager(clone(body, namespace={**body.__globals__, _REGISTRY: copy}))
        with block(*args, **kwargs), Overrides({_KEY: copy._active_backend}):
            yield

    return attention_backend
