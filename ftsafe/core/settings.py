"""Blocks that set something which has to stay process-wide, such as one of torch's C++ flags.

Bystanders cannot be shielded from these. What can be promised is that users of such a block see their own
setting, and that the original comes back. Blocks take turns (see `turns`), and upstream's own blocks are always
left in the reverse of the order they were entered: one that ends early is kept open until those above it end.
"""

from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ftsafe.core.fork import after_fork
from ftsafe.core.gate import Gate
from ftsafe.core.turns import Turns

# One queue for all settings, so that it can see two threads nest them in opposite orders.
turns: Turns[tuple[str, object]] = Turns(lambda one, other: one[0] == other[0] and one[1] != other[1], patience=30)


class _OpenBlock:
    def __init__(self, value: object, block: AbstractContextManager[Any]) -> None:
        self.value = value
        self.block = block
        self.result = block.__enter__()
        self.threads: list[int] = []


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
        try:
            yield joined.result
        finally:
            with _switching.exclusive():
                if thread in joined.threads:
                    joined.threads.remove(thread)
                _unwind(stack)


def _unwind(stack: list[_OpenBlock]) -> None:
    while stack and not stack[-1].threads:
        stack.pop().block.__exit__(None, None, None)


@after_fork
def _end_blocks_of_other_threads() -> None:
    for stack in _stacks.values():
        for block in stack:
            block.threads = [thread for thread in block.threads if thread == get_ident()]
        _unwind(stack)
