"""transformers 4 has its own `init_on_device`. In 5 it replaces `torch.linspace` while it builds on the meta device."""

from types import ModuleType

from ftsafe.core.errors import NotNeeded
from ftsafe.core.patch import Patch
from ftsafe.core.scope.confine import confine
from ftsafe.scopes.default_dtype import warm_device_constructors
from ftsafe.shims.loading import confine_empty_weights


def apply(module: ModuleType, patch: Patch) -> None:
    if hasattr(module, "init_on_device"):
        confine_empty_weights(patch, module, "init_on_device")
    elif hasattr(module, "meta_device_safe_creation_ops"):
        confine(patch, module, "meta_device_safe_creation_ops", "linspace", prepare=warm_device_constructors)
    else:
        raise NotNeeded("this version builds on the meta device without replacing anything")
