"""Skipping or guarding initialisation replaces the functions of `torch.nn.init` for every thread."""

from types import ModuleType

from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch, expect, mentions
from ftsafe.shims._loading import clean_init_table


def apply(module: ModuleType, patch: Patch) -> None:
    switches = ["no_init_weights", *["guard_torch_init_functions"] * module.__name__.endswith(".initialization")]
    expect(module, "no_init_weights")
    clean_init_table(module)
    for name in switches:
        # A flag in transformers 4, a method in 5.
        make_request_local(patch, module, name, "setattr", *mentions(module, name) & {"_init_weights", "init_weights"})
