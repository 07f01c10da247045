"""accelerate's shared states count as initialised from their first attribute on, so a thread can get half of one."""

from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._sync.lock import EXCLUSIVE, Lock

# One for all three: each builds or reads the others.
_building = Lock("accelerate's shared state")


def apply(module: ModuleType, patch: Patch) -> None:
    for state in (module.PartialState, module.AcceleratorState, module.GradientState):
        expect(state, "__init__", "_shared_state", "initialized")
        patch.wrap(state, "__init__", _alone)
        patch.wrap(state, "_reset_state", _alone)


def _alone(stock: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _building.hold(EXCLUSIVE, f"{stock.__qualname__}()"):
            return stock(*args, **kwargs)

    return call
