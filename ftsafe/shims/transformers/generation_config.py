"""A request sets `model.generation_config`, or a value in it, and another sets its own before it generates."""

import copy
import sys
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch
from ftsafe._settings import attributes, callers, flows
from ftsafe._settings.attributes import OwnValue, Place
from ftsafe._settings.callers import Spelling

_NAME = "generation_config"


def apply(module: ModuleType, patch: Patch) -> None:
    flows.follow_flows(patch)
    if module.__name__ == "transformers.modeling_utils":
        patch.set(module.PreTrainedModel, _NAME, _OwnConfig(module.PreTrainedModel, _NAME))
        return
    kind = module.GenerationConfig
    constructor = kind.__init__.__code__

    def __setattr__(config: Any, name: str, value: Any) -> None:
        # Its constructor makes most of the stores, about seventy for each config.
        if sys._getframe(1).f_code is constructor or name.startswith("_") or not _is_a_setting(config, name):
            super(kind, config).__setattr__(name, value)
        else:
            attributes.assign(Place(config, name), value, Spelling(name, {name}))

    patch.set(kind, "__setattr__", __setattr__)
    patch.wrap(kind, "to_dict", _as_the_caller_sees_it)


def _is_a_setting(owner: object, name: str) -> bool:
    """The libraries store on their own copies, many times in each `generate`."""
    if callers.is_by_a_library(but_for={"update"}) or isinstance(getattr(type(owner), name, None), property):
        return False
    return not callers.is_being_built(type(owner))


def _as_the_caller_sees_it(to_dict: Function) -> Function:
    def own_to_dict(config: Any, *args: Any, **kwargs: Any) -> Any:
        return to_dict(
            copy.copy(config) if flows.setters and attributes.own_values(config) else config, *args, **kwargs
        )

    return own_to_dict


class _OwnConfig(OwnValue):
    def __set__(self, model: Any, config: Any) -> None:
        if _is_a_setting(model, _NAME):
            attributes.assign(Place(model, _NAME), config, Spelling(_NAME, {_NAME}))
        else:
            super().__set__(model, config)
