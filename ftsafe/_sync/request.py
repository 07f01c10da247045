"""A request is one logical flow of work, and is known by the blocks that are open in it: overrides and held locks.

One request may run on many threads (a task and the workers that it awaits), and many on one thread (the tasks of an
event loop). So the blocks live in a ContextVar. A block belongs to one entry, not to a context: many contexts may
list it, and any of them may close it. A closed block is ignored, so a context that still lists it is merely untidy.
"""

from __future__ import annotations

import _thread
from _contextvars import ContextVar
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType

from ftsafe._process.fork import LeafLock, after_fork, held_by

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from typing import Any

Stack = tuple["Block", ...]
"""Innermost first."""

blocks: ContextVar[Stack] = ContextVar("ftsafe request", default=())
_open_scopes: dict[Scope, bool] = {}
_UNSET: Any = object()


class Block:
    # No class defaults for what every entry stores: the interpreter would not specialise those stores.
    is_open: bool
    thread: int | None
    """Where the block's own code runs. None while that is a suspended generator."""
    is_inherited = True
    """Whether work that the request hands off sees the block without `carry`."""
    reaches_callers = True
    """Whether the code that steps a generator sees this block while it is open in there, as with upstream's blocks."""
    concerns_backward = True
    """Whether the hooks and recomputations of a `backward()` inside it have to see it."""
    inside: Collection[int] = ()
    """For the call of a model: the ids of the objects whose calls are a part of it."""
    values: dict[Hashable, Any] = {}  # noqa: RUF012 (a Scope has its own, and nobody writes to this one)

    def __init__(self) -> None:
        self.is_open, self.thread = False, None
        self._cleanup: tuple[Callable[[], object], ...] = ()

    def on_close(self, step: Callable[[], object]) -> None:
        """`step` may run on any thread, and in a forked child."""
        self._cleanup += (step,)

    def _clean_up(self) -> None:
        cleanup, self._cleanup = self._cleanup, ()
        if len(cleanup) < 2:  # an ExitStack would be much of a claim's cost
            for step in cleanup:
                step()
            return
        with ExitStack() as steps:
            for step in cleanup:
                steps.callback(step)


NO_REQUEST = Block()
"""It is never open. Work that is handed off in its sight is nobody's."""


class Scope(Block):
    """A block of values for `lookup`.

    `in_other_threads` makes the context that a thread enters when the scope comes to it, for state that torch keeps
    by thread.
    """

    lasts = False
    """Whether a thread or task that is handed the scope keeps it until that work ends, even if the block has."""

    def __init__(
        self,
        values: dict[Hashable, Any] | None = None,
        *,
        in_other_threads: Callable[[], AbstractContextManager[object]] | None = None,
    ) -> None:
        super().__init__()
        self.values = {} if values is None else values
        self.in_other_threads = in_other_threads
        self.threads = {_thread.get_ident()}
        """Those on which that state is in place."""
        self._resources, self._twins = Block(), [self]

    def on_close(self, step: Callable[[], object]) -> None:
        self._resources.on_close(step)

    def twin(self) -> Scope:
        """Return a scope with the same values that is closed on its own. Resources stay until the last one is."""
        twin = object.__new__(type(self))
        with WhileInUse.lock:
            vars(twin).update(vars(self), thread=None, threads=set(), _cleanup=())
            if twin.is_open:
                self._twins.append(twin)
                _open_scopes[twin] = True
        return twin

    def open(self) -> None:
        self.thread = _thread.get_ident()
        self.is_open = _open_scopes[self] = True
        blocks.set((self, *current()))

    def close(self) -> None:
        if _open_scopes.pop(self, False):
            with WhileInUse.lock:
                self.is_open, self.values = False, {}
                self._twins.remove(self)
                is_last = not self._twins
            try:
                self._clean_up()
            finally:
                if is_last:
                    self._resources._clean_up()


class _View(ModuleType):
    """dynamo cannot trace `ContextVar.get`. But it reads a module's attribute for real, and guards on what it finds."""

    @property
    def overrides(self) -> list[dict[Hashable, Any]]:
        return [block.values for block in blocks.get() if block.values]


_view = _View(f"{__name__}.view")


def lookup(key: Hashable, default: Any = None) -> Any:
    """Return the innermost value for `key` that the calling request can see."""
    for values in _view.overrides:
        value = values.get(key, _UNSET)
        if value is not _UNSET:
            return value
    return default


def block_with(key: Hashable) -> Scope | None:
    return next((block for block in blocks.get() if key in block.values and isinstance(block, Scope)), None)


def current() -> Stack:
    """Return the calling request's open blocks."""
    stack = blocks.get()
    return stack and tuple([block for block in stack if block.is_open])


@contextmanager
def seeing(stack: Stack) -> Iterator[None]:
    """Make `stack` all that the caller sees, for the length of the block."""
    before = blocks.get()
    blocks.set(stack := stack or (NO_REQUEST,))
    try:
        with on_this_thread(stack):
            yield
    finally:
        _go_back(stack, before)


def call_seeing(stack: Stack, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`seeing` around one call, at a tenth of the cost: a loader hands off a task for each weight."""
    before = blocks.get()
    blocks.set(stack)
    try:
        for block in stack:
            if isinstance(block, Scope) and block.in_other_threads:
                with on_this_thread(stack):
                    return function(*args, **kwargs)
        return function(*args, **kwargs)
    finally:
        _go_back(stack, before)


def _go_back(stack: Stack, before: Stack) -> None:
    if blocks.get() is not stack:  # a generator may have opened a block meanwhile, and still be suspended inside it
        before = (*(block for block in current() if block not in stack and block not in before), *before)
    blocks.set(before)


@contextmanager
def on_this_thread(stack: Stack) -> Iterator[None]:
    """Put in place what the scopes need on each thread. Having a scope in the context does not show that it is."""
    thread = _thread.get_ident()
    with ExitStack() as contexts:
        for scope in reversed(stack):
            if isinstance(scope, Scope) and scope.in_other_threads and scope.is_open and thread not in scope.threads:
                contexts.enter_context(scope.in_other_threads())
                scope.threads.add(thread)
                contexts.callback(scope.threads.discard, thread)
        yield


def survives_fork(block: Block) -> bool:
    """In a forked child: say whether the block's code can still run, and so end it."""
    return block in blocks.get() or block.thread == _thread.get_ident()


class WhileInUse:
    """Something process-wide that is put in place by its first user and taken away by its last."""

    lock = LeafLock()

    def __init__(self) -> None:
        self._users = 0

    def use_for(self, block: Block) -> None:
        block.on_close(self.use())

    def use(self) -> Callable[[], None]:
        """Return the step that ends this use."""
        with self.lock:
            if not self._users:
                self.put_in_place()
            self._users += 1
        return self._release

    def put_in_place(self) -> None:
        raise NotImplementedError

    def take_away(self) -> None:
        raise NotImplementedError

    def _release(self) -> None:
        with self.lock:
            self._users -= 1
            if not self._users:
                self.take_away()


@after_fork
def _close_scopes_of_other_threads() -> None:
    global _open_scopes
    _open_scopes = dict.fromkeys(held_by(_open_scopes, Scope), True)
    for scope in list(_open_scopes):
        if not survives_fork(scope):
            scope.close()
