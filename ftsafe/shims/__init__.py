"""The shims: what goes wrong upstream, and the few lines that mend it.

The shim `library.hazard` has a record in `catalogue/` and a module `library/hazard.py` whose
`apply(module, patch)` runs once for each of its target modules. Only the records load with
`import ftsafe.auto`; a shim's module loads when its target does.
"""

from importlib import import_module

from ftsafe.core.shim import Apply, Shim
from ftsafe.shims.catalogue import audited, devices, environment, loading, memory, sharing, torch_state, tracing

TOPICS: dict[str, tuple[Shim, ...]] = {
    "Environment": environment.SHIMS,
    "Devices": devices.SHIMS,
    "Loading": loading.SHIMS,
    "Sharing": sharing.SHIMS,
    "torch's global state": torch_state.SHIMS,
    "Tracing and compiling": tracing.SHIMS,
    "Memory": memory.SHIMS,
    "Particular models and helpers": audited.SHIMS,
}
SHIMS = tuple(shim for shims in TOPICS.values() for shim in shims)


def load_apply(shim: Shim) -> Apply:
    apply: Apply = import_module(f"{__name__}.{shim.name}").apply
    return apply
