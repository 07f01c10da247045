"""diffusers has its own `no_init_weights`, which replaces the functions of `torch.nn.init` for every thread."""

from types import ModuleType

from ftsafe.core.patch import Patch
from ftsafe.core.scope.confine import confine
from ftsafe.shims.loading import clean_init_table


def apply(module: ModuleType, patch: Patch) -> None:
    clean_init_table(module)
    confine(patch, module, "no_init_weights", "setattr")
