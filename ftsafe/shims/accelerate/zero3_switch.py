"""`zero3_init_context_manager` drops the DeepSpeed config that transformers keeps in a global, and then makes another.

Inside the block that global is the request's own. Blocks take turns, since each also sets a flag on the plugin.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from ftsafe._overrides.flags import flag_key, redirect_readers
from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.propagation import InheritedBlock
from ftsafe._patching.patch import Function, Patch, expect, expect_parameters
from ftsafe._patching.redirect import clone
from ftsafe._sync.lock import EXCLUSIVE, Lock
from ftsafe._sync.request import block_with

_INTEGRATION = "transformers.integrations.deepspeed"
_CONFIG = "_hf_deepspeed_config_weak_ref"
_turns = Lock("a DeepSpeed plugin's ZeRO-3 switch")


def apply(module: ModuleType, patch: Patch) -> None:
    if module.__name__ != _INTEGRATION:
        expect_parameters(module.DeepSpeedPlugin, "zero3_init_context_manager", "self", "enable")
        expect(module.DeepSpeedPlugin, "zero3_init_context_manager", "dschf", "set_deepspeed_weakref")
        patch.redirect_context(module.DeepSpeedPlugin, "zero3_init_context_manager", _for_the_request)
        return

    def storing_in_the_block(stock: Any) -> Function:
        def store(*args: Any, **kwargs: Any) -> None:
            if (block := block_with(key := flag_key(module, _CONFIG))) is None:
                stock(*args, **kwargs)
                return
            clone(stock, namespace=(stored := vars(module).copy()))(*args, **kwargs)
            block.values[key] = stored[_CONFIG]

        return store

    for name in ("set_hf_deepspeed_config", "unset_hf_deepspeed_config"):
        expect(module, name, _CONFIG)
        patch.redirect(module, name, storing_in_the_block)


def _for_the_request(stock: Function) -> Function:
    @contextmanager
    def switch(plugin: Any, enable: bool) -> Iterator[None]:
        with InheritedBlock(_turns, EXCLUSIVE, "zero3_init_context_manager()"):
            is_a_change = plugin.zero3_init_flag != enable
            with _own_config(import_module(_INTEGRATION)) if is_a_change else Overrides(), stock(plugin, enable):
                yield

    return switch


@contextmanager
def _own_config(module: ModuleType) -> Iterator[object]:
    """What the block leaves behind becomes everyone's, in one step."""
    key, before = flag_key(module, _CONFIG), getattr(module, _CONFIG)
    others_config = before and before()  # the reference is weak, and the plugin is about to drop its own
    after = before
    try:
        with Overrides({key: before}) as scope:
            redirect_readers(module, _CONFIG, scope)
            try:
                yield others_config
            finally:
                after = scope.values.get(key, before)
    finally:
        if after is not before:
            setattr(module, _CONFIG, after)
