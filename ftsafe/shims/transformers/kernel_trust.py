"""One load's `allow_all_kernels=True` lets every thread run kernels from untrusted repositories."""

from types import ModuleType

from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch


def apply(module: ModuleType, patch: Patch) -> None:
    make_request_local(patch, module, "allow_all_hub_kernels", "ALLOW_ALL_KERNELS")
