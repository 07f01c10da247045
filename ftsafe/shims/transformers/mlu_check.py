"""`is_torch_mlu_available` sets a variable only so that torch_mlu reads it back."""

from types import ModuleType

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Patch, mentions
from ftsafe.shims._environment import keep_writes_private

_SWITCH = "PYTORCH_CNDEV_BASED_MLU_CHECK"


def apply(module: ModuleType, patch: Patch) -> None:
    if not hasattr(module, "is_torch_mlu_available") or _SWITCH not in mentions(module, "is_torch_mlu_available"):
        raise NotNeeded(f"nothing sets {_SWITCH} in this version")
    keep_writes_private(patch, module, "is_torch_mlu_available", [_SWITCH])
