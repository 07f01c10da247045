"""`adapter_names=` hangs hooks on the shared layers for one call, and prompt learning swaps methods during `generate`.

`forward` is gated as well as `__call__`, because peft's own wrappers call it directly.
"""

from types import ModuleType

from ftsafe._patching.patch import Patch
from ftsafe.shims._sharing import gate_models

_CLASSES = {"peft.peft_model": "PeftModel", "peft.mixed_model": "PeftMixedModel"}


def apply(module: ModuleType, patch: Patch) -> None:
    gate_models(patch, getattr(module, _CLASSES.get(module.__name__, "BaseTuner")), "forward|generate")
