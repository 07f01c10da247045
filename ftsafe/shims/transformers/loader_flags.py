"""Module flags tell nested constructors that a quantized or ZeRO-3 model is being built, in every thread."""

from types import ModuleType

from ftsafe.core.patch import Patch
from ftsafe.core.scope.confine import confine


def apply(module: ModuleType, patch: Patch) -> None:
    confine(patch, module, "set_quantized_state", "_is_quantized")
    confine(patch, module, "set_zero3_state", "_is_ds_init_called")
