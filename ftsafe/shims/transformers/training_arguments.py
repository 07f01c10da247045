"""Making TrainingArguments resets accelerate's shared state, builds it again and reads it, so that is one step."""

from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch
from ftsafe._sync.lock import EXCLUSIVE
from ftsafe.shims.accelerate._owners import building


def apply(module: ModuleType, patch: Patch) -> None:
    def in_turn(finish: Function) -> Function:
        def __post_init__(*args: Any, **kwargs: Any) -> Any:
            with building.hold(EXCLUSIVE, "TrainingArguments()"):
                return finish(*args, **kwargs)

        return __post_init__

    patch.wrap(module.TrainingArguments, "__post_init__", in_turn)
