"""Any module may keep state on itself during a call, so one that a second thread calls is shared from then on."""

from types import ModuleType

from ftsafe._patching.patch import Patch
from ftsafe.shims._sharing import cover_every_module


def apply(torch: ModuleType, patch: Patch) -> None:
    cover_every_module(patch)
