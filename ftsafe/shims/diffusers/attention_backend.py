"""`attention_backend` saves, sets and restores a class attribute.

Compiled forwards read that attribute, so it stays a plain process-wide value and its users take turns.
"""

from types import ModuleType

from ftsafe.core.patch import Patch, expect
from ftsafe.shims.settings import take_turns


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module, "attention_backend", "_active_backend")
    take_turns(patch, module, "attention_backend", "attention_backend")
