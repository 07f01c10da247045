"""`KwargsHandler.to_kwargs` empties the environment to learn a handler's defaults, in every `Accelerator()`."""

from types import ModuleType

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Patch, mentions
from ftsafe.shims._environment import keep_writes_private


def apply(module: ModuleType, patch: Patch) -> None:
    if not mentions(module.KwargsHandler, "to_kwargs") & {"clear_environment", "environ"}:
        raise NotNeeded("to_kwargs leaves the environment alone in this version")
    keep_writes_private(patch, module.KwargsHandler, "to_kwargs", None)
