"""A pipeline whose steps pass values to each other through `self` mixes up requests, so its calls take turns."""

from types import ModuleType

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Patch


def apply(module: ModuleType, patch: Patch) -> None:
    if not module.is_torch_available():
        raise NotNeeded("torch is not installed")
    from ftsafe.shims._sharing import gate_methods

    gate_methods(patch, module.Pipeline, "__call__")
