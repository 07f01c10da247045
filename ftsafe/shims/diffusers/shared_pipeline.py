"""A pipeline keeps its guidance scale on `self`, and its scheduler keeps the current step, so calls take turns.

Pipelines that have their own schedulers still run together over the same models. A change of several
components, such as `load_lora_weights` or `to`, is one step to other calls.
"""

from types import ModuleType

from ftsafe._patching.patch import Patch
from ftsafe.shims._sharing import gate_methods, hold_changes


def apply(module: ModuleType, patch: Patch) -> None:
    base = getattr(module, "ModularPipeline" if "modular" in module.__name__ else "DiffusionPipeline")
    gate_methods(patch, base, "__call__|encode_prompt|invert")
    hold_changes(patch, base)
