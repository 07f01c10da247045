"""`RemovableHandle.next_id` is a bare counter, so two hooks can get one id and one overwrites the other."""

from types import ModuleType

from ftsafe._patching.patch import Patch, expect
from ftsafe._torch.hook_lock import with_hook_lock


def apply(torch: ModuleType, patch: Patch) -> None:
    for name in ("__init__", "__setstate__"):
        expect(torch.utils.hooks.RemovableHandle, name, "next_id")
        patch.wrap(torch.utils.hooks.RemovableHandle, name, with_hook_lock)
