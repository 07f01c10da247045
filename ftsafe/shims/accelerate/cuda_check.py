"""`is_cuda_available` sets a variable that switches torch to its NVML check, for every thread.

On a private copy of the variable torch still takes that path, so the answer is stock's and CUDA stays
uninitialised. The check for MLU devices has the same shape.
"""

from types import ModuleType

from ftsafe._patching.patch import Patch, expect
from ftsafe.shims._environment import keep_writes_private

_CUDA_SWITCH = "PYTORCH_NVML_BASED_CUDA_CHECK"
_MLU_SWITCH = "PYTORCH_CNDEV_BASED_MLU_CHECK"


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module, "is_cuda_available", _CUDA_SWITCH)
    keep_writes_private(patch, module, "is_cuda_available", [_CUDA_SWITCH])
    keep_writes_private(patch, module, "is_mlu_available", [_MLU_SWITCH])
