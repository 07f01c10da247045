"""The records of the shims for Lightning. They load with `import ftsafe.auto`."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "lightning.data_loaders",
        ("lightning.fabric.utilities.data", "lightning_fabric.utilities.data"),
        "Trainers that ask for their data at once leave DataLoader.__init__ wrapped, one level deeper each time.",
    ),
)
