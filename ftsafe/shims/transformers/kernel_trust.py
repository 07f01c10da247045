"""One load's `allow_all_kernels=True` lets every thread run kernels from untrusted repositories."""

from types import ModuleType

from ftsafe.core.errors import NotNeeded
from ftsafe.core.patch import Patch
from ftsafe.core.scope.confine import confine


def apply(module: ModuleType, patch: Patch) -> None:
    if not hasattr(module, "allow_all_hub_kernels"):
        raise NotNeeded("this version has no allow_all_hub_kernels")
    confine(patch, module, "allow_all_hub_kernels", "ALLOW_ALL_KERNELS")
