"""The claims on the model lock that last for a block of code, and not for one call."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from ftsafe._models import barriers
from ftsafe._models.access_sets import Tree, access_of_block
from ftsafe._models.calls import NOTHING, models
from ftsafe._models.state import State
from ftsafe._overrides.propagation import ExplicitBlock, InheritedBlock
from ftsafe._sync.lock import Claim
from ftsafe._sync.modes import Access
from ftsafe._torch.eager import never_compiled, stays_eager


def versions_of(tree: Tree) -> set[int]:
    """Return what `shared` reads and only `exclusive` writes. No object has such an id."""
    return {-key for key in (*tree.ids, *map(id, tree.parts))}


class _DeferredVersions(Access):
    reads = writes = frozenset()
    is_read = False

    def __init__(self, target: Any) -> None:
        self._target = target

    def resolved(self) -> Access:
        return Access(versions_of(Tree(self._target)))


class SameVersion(Claim):
    """Held through a library's own call of several steps. Each step takes the lock that it needs by itself."""

    is_inherited = True


@stays_eager
def call_one_version(target: Any, entry: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if is_dynamo_compiling():
        return function(target, *args, **kwargs)
    claim = _same_version(target, entry)
    try:
        return function(target, *args, **kwargs)
    finally:
        _end(claim)


@never_compiled
def _same_version(target: Any, entry: str) -> Claim:
    return SameVersion(models, _DeferredVersions(target), f"{type(target).__name__}.{entry}()").__enter__()


@never_compiled
def _end(claim: Claim) -> None:
    claim.release()
    claim.mode = NOTHING


class Exclusive(ExplicitBlock):
    has_plain_objects = False
    """Whether it holds an object whose changes no barrier sees."""

    def release(self) -> None:
        State.settings = object()
        if self.has_plain_objects or not barriers.are_available():
            State.expire_all()
        super().release()


def alone_in(*targets: Any, what: str) -> Claim:
    """Return a block that keeps other requests' calls out of `targets`. `what` names it in messages."""
    return InheritedBlock(models, access_of_block(*targets), what)  # now, because the block may take the model apart
