"""transformers 4 has its own `init_on_device`. In 5 it replaces `torch.linspace` while it builds on the meta device."""

from types import ModuleType

from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch
from ftsafe._torch.default_dtype import warm_device_constructors
from ftsafe.shims._loading import make_empty_weights_local


def apply(module: ModuleType, patch: Patch) -> None:
    if module.__name__.endswith(".accelerate"):
        make_empty_weights_local(patch, module, "init_on_device")
    else:
        make_request_local(patch, module, "meta_device_safe_creation_ops", "linspace", prepare=warm_device_constructors)
