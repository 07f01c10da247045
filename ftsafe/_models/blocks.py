"""The claims on the model lock that last for a block of code, and not for one call."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from ftsafe._models import stream_order
from ftsafe._models.calls import NOTHING, models
from ftsafe._models.parts import forget_parts
from ftsafe._models.tree import Tree
from ftsafe._overrides.propagation import ExplicitBlock, InheritedBlock
from ftsafe._sync.lock import Claim
from ftsafe._sync.modes import Access, writing
from ftsafe._torch.cuda import may_have_streams
from ftsafe._torch.eager import never_compiled, stays_eager


def versions_of(tree: Tree) -> set[int]:
    """Return what `shared` reads and only `exclusive` writes. No object has such an id."""
    return {-key for key in (*tree.ids, *map(id, tree.owners))}


class _Versions(Access):
    """They are looked up only once another request is about."""

    def __init__(self, target: Any) -> None:
        super().__init__()
        self._target = target

    def complete(self) -> None:
        self.reads = self.reads or versions_of(Tree(self._target))


class SameVersion(Claim):
    """Held through a library's own call of several steps. Each step takes the lock that it needs by itself."""

    is_inherited = True


@stays_eager
def call_one_version(target: Any, entry: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if is_dynamo_compiling():
        return function(target, *args, **kwargs)
    claim = _same_version(target, entry)
    try:
        try:
            _begin(claim)
            return function(target, *args, **kwargs)
        finally:
            _end(claim)
    except BaseException as error:  # an interruption may have cut that short
        _end(claim, error)
        raise


@never_compiled
def _same_version(target: Any, entry: str) -> Claim:
    return SameVersion(models, _Versions(target), f"{type(target).__name__}.{entry}()")


@never_compiled
def _begin(claim: Claim) -> None:
    claim.acquire()


@never_compiled
def _end(claim: Claim, error: BaseException | None = None) -> None:
    claim.release() if error is None else claim.abandon(error)
    claim.mode = NOTHING


class Writer(Claim):
    """A claim that has `tree` to itself, on the devices' streams too."""

    target: Any = None
    tree: Tree | None = None
    _streams: Any = ()

    def acquire(self) -> None:
        super().acquire()
        if self.wait is None:  # or a task is yet to await it
            self.order_streams()

    def order_streams(self) -> None:
        if may_have_streams() and (tree := self.tree) is not None:
            self._streams = stream_order.begin(self.target, self.mode)
            stream_order.keep_memory_of([*tree.modules, *tree.owners])

    def release(self) -> None:
        try:
            if may_have_streams() and self.tree is not None and self in self.lock.holders:
                stream_order.end(self.target, self.mode, self._streams)
        finally:
            self.target = self.tree = None  # a context may list the claim for long
            super().release()


class Exclusive(Writer, ExplicitBlock):
    def release(self) -> None:
        try:
            if self.is_open:
                forget_parts(self.mode.writes)  # type: ignore[attr-defined]
        finally:
            super().release()


class _Alone(Writer, InheritedBlock):
    pass


def alone_in(*targets: Any, what: str) -> Claim:
    """Return a block that keeps other requests' calls out of `targets`. `what` names it in messages."""
    claim = _Alone(models, writing((tree := Tree(*targets)).everything()), what)
    claim.target, claim.tree = targets[0], tree
    return claim
