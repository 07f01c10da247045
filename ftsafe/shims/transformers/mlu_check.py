"""`is_torch_mlu_available` sets a variable only so that torch_mlu reads it back."""

from types import ModuleType

from ftsafe._patching.patch import Patch, expect
from ftsafe.shims._environment import keep_writes_private

_SWITCH = "PYTORCH_CNDEV_BASED_MLU_CHECK"


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module, "is_torch_mlu_available", _SWITCH)
    keep_writes_private(patch, module, "is_torch_mlu_available", [_SWITCH])
