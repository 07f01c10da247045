"""Video autoencoders keep frames between chunks on `self`, and a LoRA scale is written into the layers."""

from types import ModuleType

from ftsafe.core.patch import Patch
from ftsafe.scopes.models.doors import gate_models


def apply(module: ModuleType, patch: Patch) -> None:
    gate_models(patch, module.ModelMixin)
