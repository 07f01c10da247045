"""A processor whose steps pass values to each other through `self` mixes up requests, so its calls take turns."""

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from ftsafe._code.reach import reach
from ftsafe._overrides.propagation import ExplicitBlock, InheritedBlock
from ftsafe._patching.patch import Function, Patch
from ftsafe._patching.subclasses import wrap_in_subclasses
from ftsafe._sync.lock import Claim
from ftsafe._sync.modes import writing
from ftsafe._sync.object_locks import claims_that_hold, hold_in_blocks, objects

_ENTRY_POINTS = ("__call__", "apply_chat_template")


def apply(module: ModuleType, patch: Patch) -> None:
    base = module.ProcessorMixin

    def choose(kind: type, name: str, method: FunctionType) -> Function | None:
        return _in_turn(name, method, base) if name in _ENTRY_POINTS else None

    wrap_in_subclasses(patch, base, choose, leave_out=base.__mro__[1:])
    patch.on_undo(hold_in_blocks(base, _claims_for_a_block))


def _claims_for_a_block(processor: Any) -> Iterator[Claim]:
    """One that stores nothing takes no lock of its own, and is kept out by those of its tokenizers."""
    yield ExplicitBlock(objects, writing({id(processor)}), "")
    for part in list(vars(processor).values()):
        yield from claims_that_hold(part) or ()


def _in_turn(name: str, method: Function, base: type) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(processor := args[0], base) or not _stores(type(processor)):
            return method(*args, **kwargs)
        with InheritedBlock(objects, writing({id(processor)}), f"{type(processor).__name__}.{name}()"):
            return method(*args, **kwargs)

    return call


def _stores(kind: type) -> bool:
    """One entry point may read what another stores, so they are judged together."""
    return any(reach(kind, name).stores for name in _ENTRY_POINTS)
