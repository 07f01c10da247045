"""accelerate's shared states count as initialised from their first attribute on, so a thread can get half of one.

And a reset empties them under the Accelerators of other threads: see `_owners`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._sync.lock import EXCLUSIVE
from ftsafe._torch.eager import unless_compiling
from ftsafe.shims.accelerate._owners import (
    before_others_reset,
    building,
    forget_uses,
    must_replace,
    note_origin,
    own_state,
    restore,
)
from ftsafe.shims.accelerate._views import ACCELERATOR, KINDS, current_view, slots, visible

# These build objects that hold the state, or read the precision from it.
_METHODS = ("prepare", "prepare_model", "prepare_data_loader", "prepare_optimizer", "prepare_scheduler", "load_state")


def apply(module: ModuleType, patch: Patch) -> None:
    if module.__name__ == "accelerate.accelerator":
        for name in _METHODS:
            patch.wrap(module.Accelerator, name, _with_own_state)
        patch.wrap(module.Accelerator, "autocast", unless_compiling(_entered_with_own_state))
        return

    @cache
    def keep_slots() -> None:  # from the first replacement on, since calls that are running rely on them
        patch.on_undo(slots.use())

    patch.on_undo(forget_uses)
    for kind in KINDS:
        state = getattr(module, kind)
        expect(state, "__init__", "_shared_state", "initialized")
        patch.wrap(state, "__init__", unless_compiling(partial(_built_alone, kind)))
        patch.wrap(state, "_reset_state", partial(_sparing_others, kind, keep_slots))
        if "__getattr__" in vars(state):
            patch.wrap(state, "__getattr__", unless_compiling(partial(_outliving_resets, kind)))


def _built_alone(kind: str, stock: Function) -> Function:
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        with building.hold(EXCLUSIVE, f"{kind}()"):
            # A bare AcceleratorState() looks the state up, and would raise between another thread's reset and build.
            if kind == ACCELERATOR and not (args or kwargs or visible(kind)) and (found := before_others_reset()):
                self.__dict__ = found
                return
            stock(self, *args, **kwargs)
            note_origin(self)

    return __init__


def _sparing_others(kind: str, keep_slots: Function, stock: Function) -> Function:
    def _reset_state(*args: Any, **kwargs: Any) -> Any:
        with building.hold(EXCLUSIVE, f"{kind}._reset_state()"):
            if must_replace(kind):
                keep_slots()
                slots.renew()
                current_view().dicts[kind] = {}
            return stock(*args, **kwargs)

    return _reset_state


def _outliving_resets(kind: str, stock: Function) -> Function:
    """A loop that was prepared on one thread and runs on another shows itself only by missing an attribute."""

    def __getattr__(self: Any, name: str) -> Any:
        if building.holders or not self.__dict__:
            with building.hold(EXCLUSIVE, f"{kind}.{name}"):
                restore(kind, self)
        return self.__dict__[name] if name in self.__dict__ else stock(self, name)

    return __getattr__


def _with_own_state(method: Function) -> Function:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with own_state(self):
            return method(self, *args, **kwargs)

    return call


def _entered_with_own_state(block: Function) -> Function:
    @contextmanager
    def enter(self: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with ExitStack() as stack:
            with own_state(self):
                value = stack.enter_context(block(self, *args, **kwargs))
            yield value

    return enter
