"""A continuous-batching manager switches the attention of the model's config for as long as it runs.

The switch is taken back at once, and only the manager's own work sees it. Until a manager has switched something, a
config's attention is read as on stock.
"""

import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from ftsafe._errors import NotNeeded
from ftsafe._models import facts
from ftsafe._models.parts import Parts
from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._patching.side_table import SideTable
from ftsafe._sync.request import lookup
from ftsafe.shims._sharing import alone_in

_ATTENTION, _STORED, _TO_RESTORE = "_attn_implementation", "_attn_implementation_internal", "_original_attn_impl"
_SWITCHES = ("switch_to_cb_friendly_attn", "switch_to_paged_attn")
_USERS = ("__init__", "warmup", "_run_generation_loop", "_get_batch_processor", "_build_cache_and_batch_processor")
_switched: SideTable[dict[Any, Any]] = SideTable(dict)
"""For each manager, its attention by config."""


def apply(module: ModuleType, patch: Patch) -> None:
    manager = module.ContinuousBatchingManager
    if not (switch := next((name for name in _SWITCHES if hasattr(manager, name)), None)):
        raise NotNeeded("this version's manager has no switch that it takes back")
    expect(manager, switch, "set_attn_implementation", _TO_RESTORE)
    expect(manager, "start", "_run_generation_loop")
    prepare = cache(lambda: _look_up_attention(patch))
    patch.wrap(manager, switch, lambda stock: _switching_for_itself(stock, prepare))
    for name in _USERS:
        if hasattr(manager, name):
            patch.wrap(manager, name, _seeing_its_switch)


def _switching_for_itself(switch: Function, prepare: Callable[[], None]) -> Function:
    def switch_for_itself(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        own = _switched[manager]
        with alone_in(model, what="a continuous-batching manager's switch of attention"):
            own.clear()
            configs = (each for each in Parts(lambda: model).living() if facts.has_base(type(each), facts.configs))
            before = [(each, vars(each).get(_STORED)) for each in configs]
            try:
                switch(manager, model, *args, **kwargs)
            finally:
                for config, attention in before:
                    if vars(config).get(_STORED) != attention:
                        prepare()
                        own[_ATTENTION, id(config)], vars(config)[_STORED] = vars(config)[_STORED], attention
                setattr(manager, _TO_RESTORE, None)

    return switch_for_itself


def _seeing_its_switch(method: Function) -> Function:
    def seeing_its_switch(manager: Any, *args: Any, **kwargs: Any) -> Any:
        with Overrides(_switched[manager]):
            return method(manager, *args, **kwargs)

    return seeing_its_switch


def _look_up_attention(patch: Patch) -> None:
    base = sys.modules["transformers.configuration_utils"].PretrainedConfig
    stock = vars(base)[_ATTENTION]
    read = stock.fget
    patch.set(base, _ATTENTION, stock.getter(lambda config: lookup((_ATTENTION, id(config))) or read(config)))
