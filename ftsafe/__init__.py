"""The thread-safety layer for torch, accelerate and transformers.

Importing this package changes nothing and imports no ML library: each public name loads on first use.
`import ftsafe.auto` turns the shims on.

PYTEST_DONT_REWRITE: FTSAFE_AUTO=1 imports this package before pytest finds its plugin, and pytest would warn.
"""

__version__ = "0.1.0"

_HOMES = {
    "install": "ftsafe._control",
    "uninstall": "ftsafe._control",
    "patched": "ftsafe._control",
    "status": "ftsafe._control",
    "ShimError": "ftsafe._errors",
    "FtsafeWarning": "ftsafe._errors",
    "DeadlockError": "ftsafe._errors",
    "carry": "ftsafe._overrides.propagation",
    "device_lock": "ftsafe._devices.device_lock",
    "serial_copies": "ftsafe._devices.device_lock",
    "default_dtype": "ftsafe._torch.default_dtype",
    "rng": "ftsafe._torch.rng",
    "isolated": "ftsafe._settings.isolated",
    "accelerator_scope": "ftsafe.shims.accelerate._scope",
    "exclusive": "ftsafe.shims._sharing",
    "shared": "ftsafe.shims._sharing",
    "share": "ftsafe.shims._sharing",
    "takes_turns": "ftsafe.shims._sharing",
    "per_thread": "ftsafe.shims._sharing",
    "freeze": "ftsafe.shims._sharing",
    "gc_paused": "ftsafe._process.garbage",
    "collect": "ftsafe._process.garbage",
    "DevicePool": "ftsafe.pool",
    "save_sharded": "ftsafe.checkpoint",
    "explain_oom": "ftsafe._devices.oom",
    "stats": "ftsafe.diagnose.live.stats",
    "PrometheusCollector": "ftsafe.diagnose.live.prometheus",
}

TYPE_CHECKING = False  # importing typing would cost more than the rest of this module
if TYPE_CHECKING:
    from ftsafe._control import install as install
    from ftsafe._control import patched as patched
    from ftsafe._control import status as status
    from ftsafe._control import uninstall as uninstall
    from ftsafe._devices.device_lock import device_lock as device_lock
    from ftsafe._devices.device_lock import serial_copies as serial_copies
    from ftsafe._devices.oom import explain_oom as explain_oom
    from ftsafe._errors import DeadlockError as DeadlockError
    from ftsafe._errors import FtsafeWarning as FtsafeWarning
    from ftsafe._errors import ShimError as ShimError
    from ftsafe._overrides.propagation import carry as carry
    from ftsafe._process.garbage import collect as collect
    from ftsafe._process.garbage import gc_paused as gc_paused
    from ftsafe._settings.isolated import isolated as isolated
    from ftsafe._torch.default_dtype import default_dtype as default_dtype
    from ftsafe._torch.rng import rng as rng
    from ftsafe.checkpoint import save_sharded as save_sharded
    from ftsafe.diagnose.live.prometheus import PrometheusCollector as PrometheusCollector
    from ftsafe.diagnose.live.stats import stats as stats
    from ftsafe.pool import DevicePool as DevicePool
    from ftsafe.shims._sharing import exclusive as exclusive
    from ftsafe.shims._sharing import freeze as freeze
    from ftsafe.shims._sharing import per_thread as per_thread
    from ftsafe.shims._sharing import share as share
    from ftsafe.shims._sharing import shared as shared
    from ftsafe.shims._sharing import takes_turns as takes_turns
    from ftsafe.shims.accelerate._scope import accelerator_scope as accelerator_scope
else:
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'ftsafe' has no attribute {name!r}")
        value = globals()[name] = getattr(__import__(_HOMES[name], fromlist=[name]), name)
        return value

    def __dir__():
        return sorted({*globals(), *_HOMES})
