"""LiLT's layers shrink the config's sizes to build their layout half. None keeps the config, so a copy serves."""

from copy import copy
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect


def apply(module: ModuleType, patch: Patch) -> None:
    for layer in (module.LiltLayer, module.LiltAttention):
        expect(layer, "__init__", "hidden_size", "channel_shrink_ratio")
        patch.wrap(layer, "__init__", _with_own_config)


def _with_own_config(construct: Function) -> Function:
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, copy(config), *args, **kwargs)

    return __init__
