"""The records of the shims for DeepSpeed. They load with `import ftsafe.auto`, so nothing else belongs here."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "deepspeed.zero_init",
        ("deepspeed.runtime.zero.partition_parameters",),
        "zero.Init, as in a ZeRO-3 load, casts every thread's new tensors and partitions their new modules.",
    ),
)
