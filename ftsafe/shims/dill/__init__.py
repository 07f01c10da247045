"""The records of the shims for dill, with which datasets makes its cache keys. They load with `import ftsafe.auto`."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "dill.stdout",
        ("dill.detect",),
        "Overlapping Dataset.map calls lose sys.stdout for good, swallow others' output and get other cache keys.",
    ),
)
