"""Word timestamps need the attention weights, so their alignment turns fused attention off on the class."""

from types import ModuleType

from ftsafe._errors import NotNeeded
from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch


def apply(module: ModuleType, patch: Patch) -> None:
    if not hasattr(module, "disable_sdpa"):
        raise NotNeeded("this is an older release, or another package of that name")
    make_request_local(patch, module, "disable_sdpa", "use_sdpa")
