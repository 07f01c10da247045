"""Skipping or guarding initialisation replaces the functions of `torch.nn.init` for every thread."""

from types import ModuleType

from ftsafe.core.errors import NotNeeded
from ftsafe.core.patch import Patch, mentions
from ftsafe.core.scope.confine import confine
from ftsafe.shims.loading import clean_init_table


def apply(module: ModuleType, patch: Patch) -> None:
    switches = [name for name in ("no_init_weights", "guard_torch_init_functions") if hasattr(module, name)]
    if not switches:
        raise NotNeeded(f"{module.__name__} does not replace the initialisers in this version")
    clean_init_table(module)
    for name in switches:
        # A flag in transformers 4, a method in 5.
        confine(patch, module, name, "setattr", *mentions(module, name) & {"_init_weights", "init_weights"})
