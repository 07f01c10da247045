"""diffusers has its own `no_init_weights`, which replaces the functions of `torch.nn.init` for every thread."""

from types import ModuleType

from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch
from ftsafe.shims._loading import clean_init_table


def apply(module: ModuleType, patch: Patch) -> None:
    clean_init_table(module)
    make_request_local(patch, module, "no_init_weights", "setattr")
