"""Each thread's stack of layers, and lookups through it.

A layer is a dict of overrides that belongs to one entry into a block, not to a thread. Several threads may have
it on their stacks (see handoff), and any thread may close it. Closing empties it, so a lookup needs no lock and
no check, and a stack that still lists it is merely untidy.

The stacks live in `threading.local`. On 3.14t a ContextVar would be inherited by a pool worker started inside
a block, and stay set there after the block had ended.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import local
from typing import Any

from ftsafe._process.fork import LeafLock, after_fork


class Block:
    """`in_other_threads` makes the context that a thread enters when it inherits this layer.

    A layer that `is_lock` is not inherited automatically: the block's purpose is to keep other threads out.
    """

    def __init__(
        self,
        values: dict[Hashable, Any] | None = None,
        *,
        in_other_threads: Callable[[], AbstractContextManager[object]] | None = None,
        is_lock: bool = False,
    ) -> None:
        self.values = {} if values is None else values
        self.in_other_threads = in_other_threads
        self.is_lock = is_lock
        self._cleanup: list[Callable[[], object]] = []

    @property
    def is_open(self) -> bool:
        return self in _open_layers

    def open(self) -> None:
        _open_layers[self] = True
        _thread.stack = (self, *current())

    def close(self) -> None:
        if _open_layers.pop(self, False):
            self.values.clear()
            _thread.stack = current()
            if self._cleanup:  # a model's call has none, and an ExitStack would be much of its cost
                with ExitStack() as steps:
                    for step in self._cleanup:
                        steps.callback(step)
                    self._cleanup.clear()

    def on_close(self, step: Callable[[], object]) -> None:
        """`step` may run on any thread, and in a forked child."""
        self._cleanup.append(step)


class WhileInUse:
    """Something process-wide that is put in place by its first user and taken away by its last."""

    lock = LeafLock()

    def __init__(self) -> None:
        self._users = 0

    def use_for(self, layer: Block) -> None:
        with self.lock:
            if not self._users:
                self.put_in_place()
            self._users += 1
            layer.on_close(self._release)

    def put_in_place(self) -> None:
        raise NotImplementedError

    def take_away(self) -> None:
        raise NotImplementedError

    def _release(self) -> None:
        with self.lock:
            self._users -= 1
            if not self._users:
                self.take_away()


class _ThreadState(local):
    def __init__(self) -> None:
        # Given a class default, dynamo (torch 2.11) guards on a `__dict__` that is not the thread's, and code
        # compiled outside a block is then reused inside one.
        self.stack: tuple[Block, ...] = ()  # innermost first


_thread = _ThreadState()
_open_layers: dict[Block, bool] = {}
_UNSET: Any = object()


def lookup(key: Hashable, default: Any = None) -> Any:
    """Return the innermost value for `key` that the calling thread can see."""
    for layer in _thread.stack:
        value = layer.values.get(key, _UNSET)
        if value is not _UNSET:
            return value
    return default


def block_with(key: Hashable) -> Block | None:
    return next((layer for layer in _thread.stack if key in layer.values), None)


def current() -> tuple[Block, ...]:
    """Return the calling thread's open layers, innermost first."""
    stack: tuple[Block, ...] = getattr(_thread, "stack", ())  # a finalizer can close a layer during `__init__`
    return stack and tuple(filter(_open_layers.__contains__, stack))


@contextmanager
def seeing(layers: tuple[Block, ...]) -> Iterator[None]:
    """Make `layers` the calling thread's whole stack for the length of the block."""
    before, _thread.stack = _thread.stack, layers
    try:
        with ExitStack() as contexts:
            for layer in reversed(layers):
                if layer.in_other_threads and layer.is_open and layer not in before:
                    contexts.enter_context(layer.in_other_threads())
            yield
    finally:
        # A generator may have opened a layer in the block and still be suspended inside it.
        _thread.stack = (*(layer for layer in current() if layer not in layers), *before)


@after_fork
def _close_layers_of_other_threads() -> None:
    global _open_layers
    _open_layers = {layer: True for layer in _open_layers}  # noqa: C420 (see fork)
    for layer in _open_layers.keys() - _thread.stack:
        layer.close()
