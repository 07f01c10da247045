"""The state of every shim once its targets are imported, for commands that report on an installation."""

from importlib import import_module

import ftsafe
from ftsafe._patching.import_hook import exists
from ftsafe._patching.status import ShimStatus
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe.shims import SHIMS


def status_after_imports() -> dict[str, ShimStatus]:
    """Import the targets of the shims that are on, and return `status()`."""
    before, import_errors = ftsafe.status(), {}
    for shim in SHIMS:
        if before[shim.name].state != "off":
            for module_name in filter(exists, shim.modules):
                try:
                    import_module(module_name)
                except Exception as error:
                    pass_on_interruption(error)
                    import_errors[shim.name] = f"{module_name} does not import: {type(error).__name__}: {error}"
    return {
        name: status._replace(reason=import_errors.get(name, status.reason)) if status.state == "waiting" else status
        for name, status in ftsafe.status().items()
    }
