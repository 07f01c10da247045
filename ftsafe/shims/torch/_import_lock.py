"""The lock under which the ML libraries are first imported."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ftsafe._sync.lock import EXCLUSIVE, Lock
from ftsafe._sync.request import current
from ftsafe._sync.waits import waiting_for

imports = Lock("the first imports of the ML libraries")


class _Import:
    def __init__(self, module_lock: Any) -> None:
        self._module_lock = module_lock

    @property
    def thread(self) -> Any:
        return self._module_lock.owner


def turn_to_import(name: str) -> AbstractContextManager[object]:
    is_importing = any(claim in imports.holders for claim in current())
    return nullcontext() if is_importing else imports.hold(EXCLUSIVE, f"import {name}")


def waiting_for_import(module_lock: Any) -> AbstractContextManager[object]:
    return waiting_for(_Import(module_lock), None) if current() else nullcontext()
