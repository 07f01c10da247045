"""The switches of activation checkpointing and of saved tensors are module globals."""

from types import ModuleType

from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch
from ftsafe._torch import names
from ftsafe._torch.eager import unless_compiling

_SWITCHES = [
    ("utils.checkpoint", "set_checkpoint_early_stop", names.CHECKPOINT_EARLY_STOP),
    ("utils.checkpoint", "set_checkpoint_debug_enabled", names.CHECKPOINT_DEBUG),
    ("autograd.graph", "allow_mutation_on_saved_tensors", names.ALLOWS_MUTATION),
]


def apply(module: ModuleType, patch: Patch) -> None:
    # autograd.graph is imported in the middle of torch's own import, so its switch is mended from "torch".
    owner = module.autograd.graph if module.__name__ == "torch" else module
    for home, switch, flag in _SWITCHES:
        if owner.__name__ == f"torch.{home}":
            make_request_local(patch, owner, switch, flag, only=unless_compiling)
