"""Blocks that change `os.environ` for real, from any number of threads.

The environment stays process-wide, since C code and child processes read it. Blocks that agree share, and blocks
that want different values of a variable take turns. Each block remembers what it replaced; one that ends out of
order hands that to the next block over the same variable, so any exit order restores the original.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ftsafe._overrides.propagation import HeldBlock
from ftsafe._process.fork import LeafLock, after_fork
from ftsafe._sync.lock import Lock
from ftsafe._sync.modes import Values

Wish = Mapping[str, str] | None
"""The variables that a block sets, or None for a block that clears them all."""

environment = Lock("the environment", nests=True)


class _Block(HeldBlock):
    def __init__(self, wish: Wish, what: str) -> None:
        super().__init__(environment, Values(wish), what)
        self.wish = wish
        self.replaced: dict[str, str | None] = {}

    def covers(self, name: str) -> bool:
        return self.wish is None or name in self.wish


_lock = LeafLock()
_blocks: list[_Block] = []  # oldest first


@contextmanager
def changed(wish: Wish, what: str) -> Iterator[None]:
    block = _Block(wish, what)
    with block:
        try:
            _begin(block)
            yield
        finally:
            _end(block)


def _begin(block: _Block) -> None:
    with _lock:
        _blocks.append(block)
        wanted = dict.fromkeys(os.environ) if block.wish is None else block.wish
        for name, value in wanted.items():
            block.replaced[name] = os.environ.get(name)
            _write(name, value)


def _end(block: _Block) -> None:
    with _lock:
        if block not in _blocks:
            return
        later = _blocks[_blocks.index(block) + 1 :]
        _blocks.remove(block)
        names = dict(block.replaced)
        if block.wish is None:  # whatever was set inside goes too
            names |= dict.fromkeys([*os.environ, *(name for other in later for name in other.replaced)])
        for name in names:
            heir = next((other for other in later if other.covers(name)), None)
            if heir is None:
                _write(name, block.replaced.get(name))
            else:
                heir.replaced[name] = block.replaced.get(name)


def _write(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    elif os.environ.get(name) != value:
        os.environ[name] = value


@after_fork
def _forget_blocks_of_other_threads() -> None:
    # Their variables stay: a child gets the environment that its parent had.
    _blocks[:] = [block for block in _blocks if block.is_open]
