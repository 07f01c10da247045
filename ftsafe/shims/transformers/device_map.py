"""`skip_device_map_check` turns off accelerate's check of the device map for every thread."""

from types import ModuleType

from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch


def apply(module: ModuleType, patch: Patch) -> None:
    make_request_local(patch, module, "skip_device_map_check", "check_device_map")
