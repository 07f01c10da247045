"""These functions change the model that they are given, layer by layer. Its methods are left to `torch.changes`."""

from types import ModuleType

from ftsafe._patching.patch import Patch
from ftsafe.shims._sharing import hold_change_of_argument

_FUNCTIONS = {
    "peft.utils.save_and_load": ("set_peft_model_state_dict",),
    "peft.utils.hotswap": ("hotswap_adapter", "hotswap_adapter_from_state_dict", "prepare_model_for_compiled_hotswap"),
    "peft.tuners.tuners_utils": ("set_adapter", "delete_adapter", "cast_adapter_dtype", "set_requires_grad"),
}


def apply(module: ModuleType, patch: Patch) -> None:
    hold_change_of_argument(patch, module, *_FUNCTIONS[module.__name__])
