"""torch's subpackages import each other in cycles, so threads that first import two of them break each other's import.

Python settles such a deadlock by raising, or by handing over a half-initialised module. Here first imports within
the ML libraries take turns. The lock has to come before the module's own lock, so it wraps importlib's entry point.
A thread that waits may hold other modules' locks, so waits for those are put into the wait-for graph.
"""

from __future__ import annotations

import _thread
import sys
from importlib import _bootstrap
from types import ModuleType

from ftsafe._patching.patch import Function, Patch, expect, out_of_sight
from ftsafe._sync.lock import EXCLUSIVE, Lock
from ftsafe._sync.request import current
from ftsafe._sync.waits import waiting_for

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from typing import Any

_LIBRARIES = ("torch", "accelerate", "transformers", "peft", "diffusers")
imports = Lock("the first imports of the ML libraries")


class _Import:
    def __init__(self, module_lock: Any) -> None:
        self._module_lock = module_lock

    @property
    def thread(self) -> Any:
        return self._module_lock.owner


def apply(importlib: ModuleType, patch: Patch) -> None:
    module_lock = _bootstrap._ModuleLock  # type: ignore[attr-defined]
    expect(module_lock, "acquire", "owner")
    patch.wrap(module_lock, "acquire", _in_the_graph)
    patch.wrap(_bootstrap, "_find_and_load", _in_turns)


def _in_turns(stock: Function) -> Function:
    @out_of_sight
    def find_and_load(name: str, *args: Any, **kwargs: Any) -> Any:
        if name in sys.modules or name.partition(".")[0] not in _LIBRARIES or _is_importing():
            return stock(name, *args, **kwargs)
        with imports.hold(EXCLUSIVE, f"import {name}"):
            return stock(name, *args, **kwargs)

    return find_and_load


def _is_importing() -> bool:
    return any(claim in imports.holders for claim in current())


def _in_the_graph(stock: Function) -> Function:
    @out_of_sight
    def acquire(module_lock: Any, *args: Any, **kwargs: Any) -> Any:
        if module_lock.owner in (None, _thread.get_ident()) or not current():
            return stock(module_lock, *args, **kwargs)
        with waiting_for(_Import(module_lock), None):
            return stock(module_lock, *args, **kwargs)

    return acquire
