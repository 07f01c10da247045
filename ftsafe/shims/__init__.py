"""The shims: what goes wrong upstream, and the few lines that mend it.

The shim `library.hazard` has a record in `library/__init__.py` and a module `library/hazard.py` whose
`apply(module, patch)` runs once for each of its target modules. Only the records load with
`import ftsafe.auto`; a shim's module loads when its target does.
"""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from ftsafe._patching.shim import Apply, Shim

_LIBRARIES = (
    "accelerate",
    "torch",
    "transformers",
    "tokenizers",
    "peft",
    "diffusers",
    "sentence_transformers",
    "huggingface_hub",
    "deepspeed",
    "triton",
    "tqdm",
    "whisper",
    "dill",
    "lightning",
    "gptqmodel",
    "timm",
)
SHIMS: tuple[Shim, ...] = tuple(shim for name in _LIBRARIES for shim in import_module(f"{__name__}.{name}").SHIMS)


def load_apply(shim: Shim) -> Apply:
    apply: Apply = import_module(f"{__name__}.{shim.name}").apply
    return apply
