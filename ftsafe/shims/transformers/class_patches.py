"""`apply_patches` replaces layer classes in the modeling modules, so other threads build with them."""

from types import ModuleType

from ftsafe.core.patch import Patch
from ftsafe.core.scope.confine import confine


def apply(module: ModuleType, patch: Patch) -> None:
    confine(patch, module, "apply_patches", "setattr")
