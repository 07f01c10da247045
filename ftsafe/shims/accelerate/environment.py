"""`patch_environment` and `clear_environment` each restore what they saw on entry, which may be another block's."""

from contextlib import AbstractContextManager
from types import ModuleType

from ftsafe._overrides.environment_blocks import changed
from ftsafe._overrides.private_environment import is_private
from ftsafe._patching.patch import Function, Patch, expect, expect_parameters
from ftsafe.shims._environment import share_patch_environment


def apply(module: ModuleType, patch: Patch) -> None:
    share_patch_environment(patch, module)
    expect_parameters(module, "clear_environment")
    expect(module, "clear_environment", "environ", "clear")
    patch.redirect_context(module, "clear_environment", _in_turns)


def _in_turns(stock: Function) -> Function:
    def clear_environment() -> AbstractContextManager[None]:
        return stock() if is_private(None) else changed(None, "clear_environment()")

    return clear_environment
