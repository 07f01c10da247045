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
    "ShimError": "ftsafe.core.errors",
    "FtsafeWarning": "ftsafe.core.errors",
    "carry": "ftsafe.core.scope.handoff",
    "device_lock": "ftsafe.scopes.device_lock",
    "serial_copies": "ftsafe.scopes.device_lock",
    "default_dtype": "ftsafe.scopes.default_dtype",
    "rng": "ftsafe.scopes.rng",
    "accelerator_scope": "ftsafe.scopes.accelerator_scope",
    "exclusive": "ftsafe.scopes.exclusive",
    "takes_turns": "ftsafe.scopes.exclusive",
    "per_thread": "ftsafe.scopes.per_thread",
    "gc_paused": "ftsafe.scopes.garbage",
    "collect": "ftsafe.scopes.garbage",
    "DevicePool": "ftsafe.pool",
    "save_sharded": "ftsafe.checkpoint",
    "explain_oom": "ftsafe.diagnose.oom",
}

TYPE_CHECKING = False  # importing typing would cost more than the rest of this module
if TYPE_CHECKING:
    from ftsafe._control import install as install
    from ftsafe._control import patched as patched
    from ftsafe._control import status as status
    from ftsafe._control import uninstall as uninstall
    from ftsafe.checkpoint import save_sharded as save_sharded
    from ftsafe.core.errors import FtsafeWarning as FtsafeWarning
    from ftsafe.core.errors import ShimError as ShimError
    from ftsafe.core.scope.handoff import carry as carry
    from ftsafe.diagnose.oom import explain_oom as explain_oom
    from ftsafe.pool import DevicePool as DevicePool
    from ftsafe.scopes.accelerator_scope import accelerator_scope as accelerator_scope
    from ftsafe.scopes.default_dtype import default_dtype as default_dtype
    from ftsafe.scopes.device_lock import device_lock as device_lock
    from ftsafe.scopes.device_lock import serial_copies as serial_copies
    from ftsafe.scopes.exclusive import exclusive as exclusive
    from ftsafe.scopes.exclusive import takes_turns as takes_turns
    from ftsafe.scopes.garbage import collect as collect
    from ftsafe.scopes.garbage import gc_paused as gc_paused
    from ftsafe.scopes.per_thread import per_thread as per_thread
    from ftsafe.scopes.rng import rng as rng
else:
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'ftsafe' has no attribute {name!r}")
        value = globals()[name] = getattr(__import__(_HOMES[name], fromlist=[name]), name)
        return value

    def __dir__():
        return sorted({*globals(), *_HOMES})
