"""The switches of activation checkpointing are module globals."""

from types import ModuleType

from ftsafe.core.patch import Patch
from ftsafe.core.scope.confine import confine
from ftsafe.scopes.eager import unless_compiling


def apply(module: ModuleType, patch: Patch) -> None:
    confine(patch, module, "set_checkpoint_early_stop", "_enable_checkpoint_early_stop", only=unless_compiling)
    confine(patch, module, "set_checkpoint_debug_enabled", "_checkpoint_debug_enabled", only=unless_compiling)
