"""The records of the shims for GPTQModel. They load with `import ftsafe.auto`."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "gptqmodel.init_weights",
        ("gptqmodel.utils.hf",),
        "A layer that is built beside one of GPTQModel's loads gets uninitialised weights.",
    ),
)
