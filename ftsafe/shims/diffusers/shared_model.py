"""Video autoencoders keep frames between chunks on `self`, and a LoRA scale is written into the layers."""

from types import ModuleType

from ftsafe._models.interceptors import gate_models
from ftsafe._patching.patch import Patch


def apply(module: ModuleType, patch: Patch) -> None:
    gate_models(patch, module.ModelMixin)
