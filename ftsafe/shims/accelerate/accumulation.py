"""All Accelerators share one gradient-accumulation state, so two that train at once step at each other's moments.

Giving each thread its own would change what the API means, so that is opt-in (`ftsafe.accelerator_scope`). This
shim only warns.
"""

import threading
import warnings
from types import ModuleType
from typing import Any
from weakref import ref

from ftsafe._errors import FtsafeWarning
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe.shims.accelerate._views import GRADIENT, is_process_wide


class _Watch:
    def __init__(self) -> None:
        self._last: tuple[threading.Thread, ref[Any]] | None = None
        self._has_warned = False

    def watching(self, stock: Function) -> Function:
        def do_sync(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._has_warned and is_process_wide(GRADIENT, accelerator.gradient_state):
                self._note(accelerator)
            return stock(accelerator, *args, **kwargs)

        return do_sync

    def _note(self, accelerator: Any) -> None:
        last, self._last = self._last, (threading.current_thread(), ref(accelerator))
        # A main thread that trained earlier is alive whether or not it has finished: it counts when it comes back.
        if last is None or last[0] in (threading.current_thread(), threading.main_thread()) or not last[0].is_alive():
            return
        if last[1]() not in (None, accelerator):
            self._has_warned = True
            warnings.warn(
                "Accelerators in two threads share one gradient-accumulation state, so optimizer steps may be added "
                "or lost. Make and use each inside `with ftsafe.accelerator_scope():`.",
                FtsafeWarning,
                stacklevel=5,
            )


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module.Accelerator, "_do_sync", "gradient_state")
    patch.wrap(module.Accelerator, "_do_sync", _Watch().watching)
