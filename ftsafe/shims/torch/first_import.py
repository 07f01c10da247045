"""torch's subpackages import each other in cycles, so threads that first import two of them break each other's import.

Python settles such a deadlock by raising, or by handing over a half-initialised module. Here first imports within
the ML libraries take turns. The turn has to come before the module's own lock, so it wraps importlib's entry point.
A thread that waits may hold other modules' locks, so it goes ahead as soon as the turn's holder is stuck on one.
"""

from __future__ import annotations

import sys
import time
from _thread import _local, get_ident
from importlib import _bootstrap
from types import ModuleType

from ftsafe._errors import ShimError
from ftsafe._patching.patch import Function, Patch, out_of_sight
from ftsafe._sync.gate import Gate

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from typing import Any

_LIBRARIES = ("torch", "accelerate", "transformers", "peft", "diffusers")
_PATIENCE = 60.0
_LOOK_EVERY = 0.05
_turn = Gate()
_holder: list[int] = []


class _ThreadState(_local):
    is_importing = False


_thread = _ThreadState()


def apply(importlib: ModuleType, patch: Patch) -> None:
    if not hasattr(_bootstrap, "_blocking_on"):
        raise ShimError("importlib no longer says which threads wait for an import")
    patch.wrap(_bootstrap, "_find_and_load", _in_turns)


def _in_turns(stock: Function) -> Function:
    @out_of_sight
    def find_and_load(name: str, *args: Any) -> Any:
        if name in sys.modules or name.partition(".")[0] not in _LIBRARIES or _thread.is_importing:
            return stock(name, *args)
        has_turn = _take_turn()
        try:
            _thread.is_importing = True
            return stock(name, *args)
        finally:
            _thread.is_importing = False
            if has_turn:
                _turn.release_exclusive()

    return find_and_load


def _take_turn() -> bool:
    deadline, was_stuck = time.monotonic() + _PATIENCE, False
    while not _turn.acquire_exclusive(_LOOK_EVERY):
        is_stuck = any(_bootstrap._blocking_on.get(thread) for thread in _holder)  # type: ignore[attr-defined]
        if (was_stuck and is_stuck) or time.monotonic() > deadline:
            return False
        was_stuck = is_stuck
    _holder[:] = [get_ident()]
    return True
