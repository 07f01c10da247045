"""torch's subpackages import each other in cycles, so threads that first import two of them break each other's import.

Python settles such a deadlock by raising, or by handing over a half-initialised module. Here first imports within
the ML libraries take turns. The lock has to come before the module's own lock, so it wraps importlib's entry point.
A thread that waits may hold other modules' locks, so waits for those are put into the wait-for graph.
"""

from __future__ import annotations

import _thread
import sys
from importlib import _bootstrap

from ftsafe._libraries import CORE
from ftsafe._patching.patch import Function, Patch, expect, out_of_sight

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_turns: Any = None
"""The module with the lock. It loads with the first of the libraries, to keep `import ftsafe.auto` light."""


def apply(importlib: ModuleType, patch: Patch) -> None:
    module_lock = _bootstrap._ModuleLock  # type: ignore[attr-defined]
    expect(module_lock, "acquire", "owner")
    patch.wrap_as_it_is(module_lock, "acquire", _in_the_graph)
    patch.wrap_as_it_is(_bootstrap, "_find_and_load", _in_turns)


def _in_turns(stock: Function) -> Function:
    @out_of_sight
    def _find_and_load(name: str, *args: Any, **kwargs: Any) -> Any:
        global _turns
        if name in sys.modules or name.partition(".")[0] not in CORE:
            return stock(name, *args, **kwargs)
        if _turns is None:
            from ftsafe.shims.torch import _import_lock as _turns
        with _turns.turn_to_import(name):
            return stock(name, *args, **kwargs)

    return _find_and_load


def _in_the_graph(stock: Function) -> Function:
    @out_of_sight
    def acquire(module_lock: Any, *args: Any, **kwargs: Any) -> Any:
        if _turns is None or module_lock.owner in (None, _thread.get_ident()):
            return stock(module_lock, *args, **kwargs)
        with _turns.waiting_for_import(module_lock):
            return stock(module_lock, *args, **kwargs)

    return acquire
