"""A pipeline whose steps pass values to each other through `self` mixes up requests, so its calls take turns."""

from types import ModuleType

from ftsafe.core.errors import NotNeeded
from ftsafe.core.patch import Patch


def apply(module: ModuleType, patch: Patch) -> None:
    if not module.is_torch_available():
        raise NotNeeded("torch is not installed")
    from ftsafe.scopes.models.doors import gate_methods

    gate_methods(patch, module.Pipeline, "__call__")
