"""Blocks that change the environment for one request.

A block is a layer over `os.environ`. One that is *exported* is also written to the real environment, for the request's
C code. There is only one of those, so exported blocks that disagree take turns.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from ftsafe._overrides.environment_layers import KEY, Layer, in_front, layer_over, own_layers
from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.propagation import HeldBlock
from ftsafe._overrides.real_environment import export, real_environment, withdraw
from ftsafe._sync.lock import Lock
from ftsafe._sync.modes import Values
from ftsafe._sync.request import Scope

Wish = Mapping[str, str] | None
"""The variables that a block sets, or None for a block that clears them all."""

environment = Lock("the environment", nests=True)


def is_layered() -> bool:
    """Say whether `os.environ` is still Python's own, and not a test's stand-in."""
    if not isinstance(mapping := os.environ, os._Environ):
        return False
    with in_front.lock:  # under which the two are given another dict. A deep copy has one of its own.
        return vars(mapping)["_data"] is getattr(getattr(os, "environb", mapping), "_data", None)


@contextmanager
def exported_environment(wish: Wish, what: str) -> Iterator[None]:
    """Change the environment for this request, its C code and its children."""
    values = {os.environ.encodekey(name): os.environ.encodevalue(value) for name, value in (wish or {}).items()}
    layer = Layer(wish is None, is_exported=True)
    with HeldBlock(environment, Values(wish), what), _layered(layer) as scope:
        scope.on_close(lambda: withdraw(layer))
        export(layer, values)
        yield


def private_environment(names: Collection[str] | None) -> AbstractContextManager[Overrides]:
    """Keep this request's writes to `names` from the real environment too, and drop them at the end.

    It is for code that sets a variable only to read it back. With None, the request starts with no variables.
    """
    layer = Layer(names is None, is_exported=False)
    if is_layered():
        for name in names or ():
            value = os.environ.get(name)
            layer.values[os.environ.encodekey(name)] = None if value is None else os.environ.encodevalue(value)
    return _layered(layer)


def own_environment(scope: Scope, values: Mapping[str, str | None] | None = None) -> None:
    """Give `scope` a private layer with these `values`, or else with a copy of all that the caller sees."""
    layer = Layer(values is None, is_exported=False)
    if is_layered():
        encode_name, encode = os.environ.encodekey, os.environ.encodevalue
        if values is None:
            layer.values = vars(os.environ)["_data"].copy()
        else:
            layer.values = {
                encode_name(name): None if value is None else encode(value) for name, value in values.items()
            }
    scope.values[KEY] = (layer, *own_layers())
    _keep_open(layer, scope)


def is_private(names: Collection[str] | None) -> bool:
    """Say whether the calling request keeps `names` (None: every variable) from the real environment."""
    layers = map(layer_over, [None] if names is None else map(os.environ.encodekey, names))
    return all(layer is not None and not layer.is_exported for layer in layers)


@contextmanager
def _layered(layer: Layer) -> Iterator[Overrides]:
    with Overrides({KEY: (layer, *own_layers())}) as scope:
        _keep_open(layer, scope)
        yield scope


def _keep_open(layer: Layer, scope: Scope) -> None:
    scope.on_close(lambda: setattr(layer, "is_open", False))
    real_environment.use_for(scope)
    if is_layered():
        in_front.use_for(scope)
