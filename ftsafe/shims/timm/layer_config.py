"""`create_model` sets the flags that layers read as they are built, and then puts back what it found."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Patch, expect


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module, "create_model", "set_layer_config")
    expect(module.set_layer_config, "__init__", "_SCRIPTABLE", "_EXPORTABLE", "_NO_JIT")
    config = sys.modules[module.set_layer_config.__module__]

    @contextmanager
    def set_layer_config(**options: bool | None) -> Iterator[None]:
        with Overrides() as scope:
            for name, value in options.items():
                if value is not None:
                    scope.override(config, f"_{name.upper()}", value)
            yield

    patch.set(module, "set_layer_config", set_layer_config)
