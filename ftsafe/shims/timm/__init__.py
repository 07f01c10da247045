"""The records of the shims for timm. They load with `import ftsafe.auto`."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "timm.layer_config",
        ("timm.models._factory",),
        "A model that is created beside one with `exportable=`, `scriptable=` or `no_jit=` is built the same way.",
    ),
)
