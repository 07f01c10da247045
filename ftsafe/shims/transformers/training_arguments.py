"""Making TrainingArguments resets accelerate's shared state, builds it again and reads it, so constructors take turns.

A Trainer that is already running still loses that state, as it does without threads. `accelerator_scope` prevents that.
"""

from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch
from ftsafe._sync.object_locks import locked


def apply(module: ModuleType, patch: Patch) -> None:
    def in_turn(finish: Function) -> Function:
        def __post_init__(*args: Any, **kwargs: Any) -> Any:
            with locked(module.TrainingArguments, what="TrainingArguments()"):
                return finish(*args, **kwargs)

        return __post_init__

    patch.wrap(module.TrainingArguments, "__post_init__", in_turn)
