"""triton's extensions turn the GIL on, and every optimizer and transformers model imports them.

They are loaded without it, and `_bindings` gives them the lock that they need in its place.
"""

from __future__ import annotations

import sys

from ftsafe.shims._gil import expect_free_threading, vouch_for

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from types import ModuleType

    from ftsafe._patching.patch import Patch

_BINDINGS = "triton._C.libtriton"
_LAUNCHERS = ("cuda_utils", "hip_utils", "__triton_launcher")
"""Built at the first launch. They keep nothing but the addresses of the driver's functions."""


def apply(module: ModuleType, patch: Patch) -> None:
    expect_free_threading()
    if module.__name__ == "importlib":
        vouch_for(patch, _BINDINGS, _is_a_launcher)
    else:
        from ftsafe.shims.triton._bindings import use_in_turns

        use_in_turns(module, patch)


def _is_a_launcher(name: str) -> bool:
    if name not in _LAUNCHERS:
        return False
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__") == "triton.runtime.build")  # anyone may have a `cuda_utils`
