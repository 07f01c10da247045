"""peft has its own `init_empty_weights`, used to load adapters, and an off switch kept on the function itself."""

from types import ModuleType

from ftsafe.core.patch import Patch
from ftsafe.core.scope.confine import confine
from ftsafe.shims.loading import confine_empty_weights


def apply(module: ModuleType, patch: Patch) -> None:
    confine_empty_weights(patch, module, "_init_on_device")
    if hasattr(module, "_skip_init_on_device"):
        confine(patch, module, "_skip_init_on_device", "_skip")
