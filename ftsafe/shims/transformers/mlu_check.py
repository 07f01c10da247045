"""`is_torch_mlu_available` sets a variable only so that torch_mlu reads it back."""

from types import ModuleType

from ftsafe.core.errors import NotNeeded
from ftsafe.core.patch import Patch, mentions
from ftsafe.shims.environment_blocks import keep_writes_private

_SWITCH = "PYTORCH_CNDEV_BASED_MLU_CHECK"


def apply(module: ModuleType, patch: Patch) -> None:
    if not hasattr(module, "is_torch_mlu_available") or _SWITCH not in mentions(module, "is_torch_mlu_available"):
        raise NotNeeded(f"nothing sets {_SWITCH} in this version")
    keep_writes_private(patch, module, "is_torch_mlu_available", [_SWITCH])
