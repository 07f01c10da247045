"""Some calls write to the model or its config: dynamic RoPE, per-call overrides, output capture, the static cache.

Every model goes through the gate, where those calls take turns and all others run together.
"""

from types import ModuleType

from ftsafe._models.interceptors import gate_models
from ftsafe._patching.patch import Patch


def apply(module: ModuleType, patch: Patch) -> None:
    gate_models(patch, module.PreTrainedModel)
