"""`save_pretrained` sets `inference_mode` on the live config while it writes it, so saves of one config take turns."""

from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._sync.object_locks import locked


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module.PeftModel, "save_pretrained", "inference_mode")
    patch.wrap(module.PeftModel, "save_pretrained", _in_turn)


def _in_turn(save: Function) -> Function:
    def save_in_turn(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with locked(*self.peft_config.values(), what="save_pretrained()"):  # models may share configs
            return save(self, *args, **kwargs)

    return save_in_turn
