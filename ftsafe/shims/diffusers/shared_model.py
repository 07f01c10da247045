"""Video autoencoders keep frames between chunks on `self`, and a LoRA scale is written into the layers."""

from types import ModuleType

from ftsafe._patching.patch import Patch
from ftsafe.shims._sharing import gate_models


def apply(module: ModuleType, patch: Patch) -> None:
    gate_models(patch, module.ModelMixin)
