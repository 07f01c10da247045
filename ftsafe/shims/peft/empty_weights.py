"""peft has its own `init_empty_weights`, used to load adapters, and an off switch kept on the function itself."""

from types import ModuleType

from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch
from ftsafe.shims._loading import make_empty_weights_local


def apply(module: ModuleType, patch: Patch) -> None:
    make_empty_weights_local(patch, module, "_init_on_device")
    make_request_local(patch, module, "_skip_init_on_device", "_skip")
