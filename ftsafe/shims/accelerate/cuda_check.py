"""`is_cuda_available` sets a variable that switches torch to its NVML check, for every thread.

On a private copy of the variable torch still takes that path, so the answer is stock's and CUDA stays
uninitialised. The check for MLU devices has the same shape.
"""

from types import ModuleType

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Patch, mentions
from ftsafe.shims._environment import keep_writes_private

_CUDA_SWITCH = "PYTORCH_NVML_BASED_CUDA_CHECK"
_MLU_SWITCH = "PYTORCH_CNDEV_BASED_MLU_CHECK"


def apply(module: ModuleType, patch: Patch) -> None:
    if _CUDA_SWITCH not in mentions(module, "is_cuda_available"):
        raise NotNeeded(f"is_cuda_available does not set {_CUDA_SWITCH} in this version")
    keep_writes_private(patch, module, "is_cuda_available", [_CUDA_SWITCH])
    if hasattr(module, "is_mlu_available"):
        keep_writes_private(patch, module, "is_mlu_available", [_MLU_SWITCH])
