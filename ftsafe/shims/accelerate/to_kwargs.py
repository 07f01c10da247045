"""`KwargsHandler.to_kwargs` empties the environment to learn a handler's defaults, in every `Accelerator()`."""

from types import ModuleType

from ftsafe._patching.patch import Patch, expect
from ftsafe.shims._environment import keep_writes_private


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module.KwargsHandler, "to_kwargs", "clear_environment")
    keep_writes_private(patch, module.KwargsHandler, "to_kwargs", None)
