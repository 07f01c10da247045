"""Blocks that set something which has to stay process-wide, such as one of torch's C++ flags.

Bystanders cannot be shielded from these. What can be promised is that users of such a block see their own
setting, and that the original comes back. Blocks that agree share and others take turns, and upstream's own blocks are
always left in the reverse of the order they were entered: one that ends early is kept open until those above it end.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from typing import Any

from ftsafe._overrides.propagation import HeldBlock
from ftsafe._process.interrupts import suppress
from ftsafe._sync import request
from ftsafe._sync.lock import Claim, Lock
from ftsafe._sync.modes import Values
from ftsafe._sync.object_locks import locked

settings = Lock("a process-wide setting", nests=True)
_UNSET = object()


class _OpenBlock:
    """Upstream's block, in a context of its own, because another thread may be the one to leave it."""

    def __init__(self, value: object, block: AbstractContextManager[Any]) -> None:
        self.value = value
        self.users: list[Claim] = []
        self._block, self._context = block, copy_context()
        self.result = self._context.run(block.__enter__)
        self.variables = {
            name: new
            for name, new in self._context.items()
            if name.get(_UNSET) is not new and name is not request.blocks
        }
        """The context variables that it set, which each request inside must see."""

    def leave(self) -> None:
        self._context.run(self._block.__exit__, None, None, None)


_stacks: dict[object, list[_OpenBlock]] = {}


@contextmanager
def holding(setting: str, value: object, make_block: Callable[[], AbstractContextManager[Any]]) -> Iterator[Any]:
    """Be inside `make_block()`, upstream's block that gives `setting` this `value`."""
    with (
        HeldBlock(settings, Values({setting: value}), setting) as claim,
        in_order(claim, setting, value, make_block) as result,
    ):
        yield result


@contextmanager
def in_order(
    claim: Claim, key: object, value: object, make_block: Callable[[], AbstractContextManager[Any]]
) -> Iterator[Any]:
    """Be inside `make_block()`, and leave it only after the blocks with this `key` that were entered later."""
    with locked(_stacks, what=claim.what):
        stack = _stacks.get(key, [])
        # Joining keeps the stack short when blocks that agree overlap without end.
        if not stack or stack[-1].value != value or not set(request.current()).isdisjoint(stack[-1].users):
            stack.append(_OpenBlock(value, make_block()))
        joined, _stacks[key] = stack[-1], stack
        joined.users.append(claim)

    def leave() -> None:
        if claim in joined.users:
            with locked(_stacks, what=claim.what):
                joined.users.remove(claim)
                while stack and not stack[-1].users:
                    if len(stack) == 1:
                        del _stacks[key]
                    stack.pop().leave()

    claim.on_close(leave)  # for a forked child that lacks this thread
    tokens = [variable.set(new) for variable, new in joined.variables.items()]
    try:
        yield joined.result
    finally:
        for token in tokens:
            with suppress(ValueError):  # the block is ending in another context
                token.var.reset(token)
        leave()
