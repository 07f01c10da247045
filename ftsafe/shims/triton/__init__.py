"""The records of the shims for triton. They load with `import ftsafe.auto`, so nothing else belongs here."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "triton.autotuner",
        ("triton.runtime.autotuner",),
        "An autotuned kernel called from two threads tunes with the other call's arguments, or raises TypeError.",
    ),
)
