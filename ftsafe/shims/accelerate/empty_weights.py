"""`init_empty_weights` and `init_on_device` replace `Module.register_parameter` for every thread."""

from types import ModuleType

from ftsafe._patching.patch import Patch
from ftsafe.shims._loading import make_empty_weights_local


def apply(module: ModuleType, patch: Patch) -> None:
    make_empty_weights_local(patch, module, "init_on_device")
