"""`Patch.redirect_context` for a context manager that is a class.

A block that began before the patch ends as on stock, and one that is open when the patch is undone ends as it began.
"""

from _thread import get_ident
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ftsafe._patching.patch import Function, Patch, python_function
from ftsafe._patching.redirect import Redirect
from ftsafe._process.fork import LeafLock

Block = AbstractContextManager[Any]


class _StockBlock:
    def __init__(self, instance: object, enter: Function, leave: Function) -> None:
        self._instance, self._enter, self._leave = instance, enter, leave

    def __enter__(self) -> Any:
        return self._enter(self._instance)

    def __exit__(self, *exc_info: object) -> Any:
        return self._leave(self._instance, *exc_info)


def redirect_block_class(patch: Patch, kind: type, replace: Callable[[Any, Block], Block]) -> None:
    """Make `with instance:` run `replace(instance, the stock block)` instead."""
    enter, leave = Redirect(python_function(kind, "__enter__")), Redirect(python_function(kind, "__exit__"))
    lock, is_undone = LeafLock(), False
    open_blocks: list[tuple[object, int, Block]] = []  # one instance may be entered by many threads

    def enter_replacement(instance: object) -> Any:
        block = replace(instance, _StockBlock(instance, enter.original, leave.original))
        value = block.__enter__()
        with lock:
            open_blocks.append((instance, get_ident(), block))
            leave.open(leave_replacement)
        return value

    def leave_replacement(instance: object, *exc_info: Any) -> Any:
        with lock:
            entries = [
                (thread == get_ident(), index)
                for index, (entered, thread, _) in enumerate(open_blocks)
                if entered is instance
            ]
            block = open_blocks.pop(max(entries)[1])[2] if entries else None
            close_if_drained()
        return leave.original(instance, *exc_info) if block is None else block.__exit__(*exc_info)

    def close_if_drained() -> None:
        if is_undone and not open_blocks:
            leave.close()

    def undo() -> None:
        nonlocal is_undone
        enter.close()
        with lock:
            is_undone = True
            close_if_drained()

    leave.open(leave_replacement)
    enter.open(enter_replacement)
    patch.on_undo(undo)
