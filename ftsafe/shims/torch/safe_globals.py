"""`safe_globals` adds to, and later removes from, the one set that every `torch.load` consults.

Here a block adds to what its own request reads instead. `add_safe_globals` stays process-wide.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.block_classes import Block, redirect_block_class
from ftsafe._patching.patch import Function, Patch, expect, expect_parameters
from ftsafe._sync import request
from ftsafe._sync.object_locks import locked
from ftsafe._torch import names

_SET = names.SAFE_GLOBALS


class _Allowed:
    """What a request's unpickler may load: the process's set as it is now, and its open blocks' additions."""

    def __init__(self, unpickler: ModuleType) -> None:
        self._namespace = vars(unpickler)

    def __iter__(self) -> Iterator[object]:
        return iter(self._namespace[_SET].union(*_additions()))


def apply(torch: ModuleType, patch: Patch) -> None:
    unpickler = names.find(names.UNPICKLER)
    block_class = getattr(unpickler, names.SAFE_GLOBALS_BLOCK)
    expect(unpickler, names.READ_SAFE_GLOBALS, _SET)
    expect_parameters(block_class, "__init__", "self", "safe_globals")
    expect(block_class, "__enter__", names.ADD_SAFE_GLOBALS, "safe_globals")

    @contextmanager
    def for_this_request(instance: Any, stock: Block) -> Iterator[None]:
        with Overrides({_SET: set(instance.safe_globals)}) as scope:
            scope.override(unpickler, _SET, _Allowed(unpickler))
            yield

    def alone(stock: Function) -> Function:
        def change(*args: Any, **kwargs: Any) -> Any:
            with locked(unpickler):  # each reads the set and stores a new one
                return stock(*args, **kwargs)

        return change

    def clearing_blocks_too(stock: Function) -> Function:
        def clear(*args: Any, **kwargs: Any) -> None:
            stock(*args, **kwargs)
            for added in _additions():
                added.clear()

        return clear

    redirect_block_class(patch, block_class, for_this_request)
    patch.redirect(unpickler, names.CLEAR_SAFE_GLOBALS, clearing_blocks_too)
    for name in (names.ADD_SAFE_GLOBALS, names.REMOVE_SAFE_GLOBALS, names.CLEAR_SAFE_GLOBALS):
        patch.redirect(unpickler, name, alone)


def _additions() -> list[set[object]]:
    return [added for block in request.current() if (added := block.values.get(_SET))]
