"""`patch_environment` and `clear_environment` change every thread's environment, and restore what they saw on entry."""

from types import ModuleType

from ftsafe._patching.patch import Function, Patch, expect, expect_parameters
from ftsafe.shims._environment import own_block, share_patch_environment


def apply(module: ModuleType, patch: Patch) -> None:
    share_patch_environment(patch, module)
    expect_parameters(module, "clear_environment")
    expect(module, "clear_environment", "environ", "clear")
    patch.redirect_context(module, "clear_environment", _for_the_request)


def _for_the_request(stock: Function) -> Function:
    return lambda: own_block(None, "clear_environment()", stock())
