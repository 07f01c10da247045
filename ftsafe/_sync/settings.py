"""Blocks that set something which has to stay process-wide, such as one of torch's C++ flags.

Bystanders cannot be shielded from these. What can be promised is that users of such a block see their own
setting, and that the original comes back. Blocks take turns (see `turns`), and upstream's own blocks are always
left in the reverse of the order they were entered: one that ends early is kept open until those above it end.
"""

from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from typing import Any

from ftsafe._process.fork import after_fork
from ftsafe._sync.gate import Gate
from ftsafe._sync.turns import Turns

# One queue for all settings, so that it can see two threads nest them in opposite orders.
turns: Turns[tuple[str, object]] = Turns(lambda one, other: one[0] == other[0] and one[1] != other[1], patience=30)


class _OpenBlock:
    """Upstream's block, in a context of its own, because another thread may be the one to leave it."""

    def __init__(self, value: object, block: AbstractContextManager[Any]) -> None:
        self.value = value
        self.threads: list[int] = []
        self._block, self._context = block, copy_context()
        self.result = self._context.run(block.__enter__)
        self.variables = {name: new for name, new in self._context.items() if name.get(_UNSET) is not new}
        """The context variables that it set, which each thread inside must see."""

    def leave(self) -> None:
        self._context.run(self._block.__exit__, None, None, None)


_UNSET = object()
_switching = Gate()
_stacks: dict[str, list[_OpenBlock]] = {}


@contextmanager
def holding(setting: str, value: object, make_block: Callable[[], AbstractContextManager[Any]]) -> Iterator[Any]:
    """Be inside `make_block()`, upstream's block that gives `setting` this `value`."""
    thread, stack = get_ident(), _stacks.setdefault(setting, [])
    with turns.taking((setting, value), setting):
        with _switching.exclusive():
            # Joining keeps the stack short when blocks that agree overlap without end.
            if not stack or stack[-1].value != value or thread in stack[-1].threads:
                stack.append(_OpenBlock(value, make_block()))
            joined = stack[-1]
            joined.threads.append(thread)
        tokens = [variable.set(new) for variable, new in joined.variables.items()]
        try:
            yield joined.result
        finally:
            for token in tokens:
                with suppress(ValueError):  # the block is ending on another thread
                    token.var.reset(token)
            with _switching.exclusive():
                if thread in joined.threads:
                    joined.threads.remove(thread)
                _unwind(stack)


def _unwind(stack: list[_OpenBlock]) -> None:
    while stack and not stack[-1].threads:
        stack.pop().leave()


@after_fork
def _end_blocks_of_other_threads() -> None:
    for stack in _stacks.values():
        for block in stack:
            block.threads = [thread for thread in block.threads if thread == get_ident()]
        _unwind(stack)
