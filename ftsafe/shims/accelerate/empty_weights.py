"""`init_empty_weights` and `init_on_device` replace `Module.register_parameter` for every thread."""

from types import ModuleType

from ftsafe.core.patch import Patch
from ftsafe.shims.loading import confine_empty_weights


def apply(module: ModuleType, patch: Patch) -> None:
    confine_empty_weights(patch, module, "init_on_device")
