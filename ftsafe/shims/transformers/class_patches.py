"""`apply_patches` replaces layer classes in the modeling modules, so other threads build with them."""

from types import ModuleType

from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch


def apply(module: ModuleType, patch: Patch) -> None:
    make_request_local(patch, module, "apply_patches", "setattr")
