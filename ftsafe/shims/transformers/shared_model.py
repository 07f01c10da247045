"""Some calls write to the model or its config: dynamic RoPE, per-call overrides, output capture, the static cache.

Every model goes through the gate, where those calls take turns and all others run together.
"""

from types import ModuleType

from ftsafe.core.patch import Patch
from ftsafe.scopes.models.doors import gate_models


def apply(module: ModuleType, patch: Patch) -> None:
    gate_models(patch, module.PreTrainedModel)
