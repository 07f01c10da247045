"""`skip_device_map_check` turns off accelerate's check of the device map for every thread."""

from types import ModuleType

from ftsafe.core.errors import NotNeeded
from ftsafe.core.patch import Patch
from ftsafe.core.scope.confine import confine


def apply(module: ModuleType, patch: Patch) -> None:
    if not hasattr(module, "skip_device_map_check"):
        raise NotNeeded("this version has no skip_device_map_check")
    confine(patch, module, "skip_device_map_check", "check_device_map")
