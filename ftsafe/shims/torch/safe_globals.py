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

_SET = "_marked_safe_globals_set"


class _Allowed:
    """What a request's unpickler may load: the process's set as it is now, and its open blocks' additions."""

    def __init__(self, unpickler: ModuleType) -> None:
        self._namespace = vars(unpickler)

    def __iter__(self) -> Iterator[object]:
        return iter(self._namespace[_SET].union(*_additions()))


def apply(torch: ModuleType, patch: Patch) -> None:
    unpickler = torch._weights_only_unpickler
    expect(unpickler, "_get_user_allowed_globals", _SET)
    expect_parameters(unpickler._safe_globals, "__init__", "self", "safe_globals")
    expect(unpickler._safe_globals, "__enter__", "_add_safe_globals", "safe_globals")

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

    redirect_block_class(patch, unpickler._safe_globals, for_this_request)
    patch.redirect(unpickler, "_clear_safe_globals", clearing_blocks_too)
    for name in ("_add_safe_globals", "_remove_safe_globals", "_clear_safe_globals"):
        patch.redirect(unpickler, name, alone)


def _additions() -> list[set[object]]:
    return [added for block in request.current() if (added := block.values.get(_SET))]
