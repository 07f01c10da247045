"""The ways into the model lock, with what is known of each library's models filled in.

Shims and users both come through here, since `share` works without `install()` and one library's model holds another's.
"""

from importlib import import_module

from ftsafe._libraries import LIBRARIES
from ftsafe._models.blocks import alone_in, call_one_version
from ftsafe._models.changes import hold_change_of_argument, hold_changes
from ftsafe._models.every_module import cover_every_module
from ftsafe._models.exclusive import alone_in_any, exclusive, shared
from ftsafe._models.freeze import freeze
from ftsafe._models.gate import call_locked
from ftsafe._models.interceptors import gate_methods, gate_models
from ftsafe._models.per_thread import per_thread
from ftsafe._models.share import share, takes_turns

__all__ = [
    "alone_in",
    "alone_in_any",
    "call_locked",
    "call_one_version",
    "cover_every_module",
    "exclusive",
    "freeze",
    "gate_methods",
    "gate_models",
    "hold_change_of_argument",
    "hold_changes",
    "per_thread",
    "share",
    "shared",
    "takes_turns",
]

for _library in (*LIBRARIES, "bitsandbytes"):
    import_module(f"ftsafe.shims.{_library}._facts")
