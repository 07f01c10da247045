"""BOFT has its own copy of accelerate's `patch_environment`."""

from types import ModuleType

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Patch
from ftsafe.shims._environment import share_patch_environment


def apply(module: ModuleType, patch: Patch) -> None:
    if module.patch_environment.__module__.startswith("accelerate."):
        raise NotNeeded("this version uses accelerate's patch_environment")
    share_patch_environment(patch, module)
