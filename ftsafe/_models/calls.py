"""A call's or a block's way through the model lock.

One lock serves every model, because models overlap: they nest, and share layers and configs. A claim's mode is its
access set, which it gets all at once, so there is no order of locks to get wrong. Work that a call hands to another
thread counts as a part of it.

The lock stays outside compiled code. Under `torch.compile(model)` it is taken eagerly around the compiled forward;
traced as a part of a larger compiled function, it is left out.
"""

import _thread
from collections.abc import Callable
from time import monotonic
from types import NoneType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ftsafe._models.access_sets import Tree, access_of_block, access_of_call
from ftsafe._models.conditions import may_write
from ftsafe._overrides.propagation import LOAN, ExplicitBlock, InheritedBlock
from ftsafe._sync import request
from ftsafe._sync.lock import Claim, Lock
from ftsafe._sync.modes import Access
from ftsafe._torch import names
from ftsafe._torch.eager import never_compiled, stays_eager

ACCESS_SET_LIFETIME = 0.05
"""For how many seconds overlapping calls may share one access set. It bounds how long a change goes unnoticed that
was made under running calls, without `exclusive`."""

models = Lock("the model")
_NOTHING = Access()
never_compiled(is_dynamo_compiling)


class _Deferred(Access):
    """An access set that is worked out only once a second request is inside some model."""

    reads = writes = frozenset()
    is_read = False
    found: Access | None = None
    version: object = None
    expiry = 0.0

    def __init__(self, target: Any, entry: str, options: dict[str, Any]) -> None:
        self.target = target
        self.entry = entry
        self.options = options

    def resolved(self) -> Access:
        return self.found or self.assess()

    def assess(self) -> Access:
        version, now = Exclusive.version, monotonic()
        # Walking modules that another thread is running costs a small model several percent, in contended
        # reference counts. So take over what a like call has just found, if it is still inside.
        for holder in list(models.holders):
            other = holder.access if type(holder) is _Call else None
            if other and (found := other.found) and other.version is version and now < other.expiry and self._is(other):
                self.expiry = other.expiry
                break
        else:
            found, self.expiry = access_of_call(self.target, self.entry, self.options), now + ACCESS_SET_LIFETIME
        self.version, self.found = version, found
        return found

    def _is(self, other: "_Deferred") -> bool:
        return (
            other.target is self.target
            and other.entry == self.entry
            and other.options.keys() == self.options.keys()
            and all(map(_are_alike, other.options.values(), map(self.options.get, other.options)))
        )

    def covers(self, inner: Any, options: dict[str, Any]) -> bool:
        """Say whether a forward of `inner` needs no more than this call has."""
        if may_write(options):
            return id(inner) in self.resolved().writes
        # The first two tests spare a request that is alone the walk.
        return inner is self.target or inner in _children(self.target) or id(inner) in self.resolved().reads


def _are_alike(first: object, second: object) -> bool:
    """Say whether two values of an option are sure to make a call store the same things."""
    return type(first) is type(second) is torch.Tensor or (first is second and type(first) in (bool, NoneType))


def _children(module: Any) -> Any:
    return module.__dict__.get(names.CHILDREN, {}).values()


class _Call(Claim):
    is_inherited = True
    access: _Deferred | None
    """None once the call has ended: a context may list the claim for long, and must not keep the model alive."""

    def __init__(self, target: Any, entry: str, options: dict[str, Any]) -> None:
        self.access = _Deferred(target, entry, options)
        Claim.__init__(self, models, self.access, f"{type(target).__name__}.{entry}()")

    @never_compiled
    def begin(self, is_nested: bool) -> None:
        access, version = self.access, Exclusive.version
        assert access is not None
        if models.holders and not is_nested:
            self.mode = access.resolved()  # a known reader needs no mutex
        self.acquire()
        while version is not Exclusive.version and access.found:  # an explicit block has changed some model meanwhile
            version, held = Exclusive.version, access.found
            if vars(fresh := access.assess()) != vars(held):
                self.release()
                self.mode = fresh
                self.acquire()

    @never_compiled
    def end(self) -> None:
        self.release()
        self.mode, self.access = _NOTHING, None


@never_compiled
def _call_for(target: Any, entry: str, options: dict[str, Any]) -> tuple[_Call | None, bool]:
    """Return the claim that a call needs, if any, and whether its request is inside some model already."""
    for outer in request.blocks.get():
        if outer.is_open and isinstance(outer, Claim) and outer.lock is models:
            break
    else:
        return _Call(target, entry, options), False
    if type(outer) is not _Call or (access := outer.access) is None:
        return _Call(target, entry, options), True
    if outer.thread == _thread.get_ident():
        return None if entry == "forward" and access.covers(target, options) else _Call(target, entry, options), True
    # Handed off. A call of a layer is a part of the caller's work, but a call of the whole model is a new request.
    call, stack = _Call(target, entry, options), request.current()
    calls = [block for block in stack[: stack.index(LOAN) if LOAN in stack else None] if type(block) is _Call]
    for position, above in enumerate(calls):
        if (access := above.access) and access.target is target:
            call.strangers = tuple(calls[: position + 1])
    return call, True


@stays_eager
def call_locked(target: Any, entry: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Return `function(target, *args, **kwargs)`, called under the lock as `target`'s method `entry`."""
    call, is_nested = (None, False) if is_dynamo_compiling() else _call_for(target, entry, kwargs)
    if call is None:
        return function(target, *args, **kwargs)
    try:
        call.begin(is_nested)
        return function(target, *args, **kwargs)
    finally:
        call.end()


def versions_of(tree: Tree) -> set[int]:
    """Return what `shared` reads and only `exclusive` writes. No object has such an id."""
    return {-key for key in tree.ids}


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
    claim.mode = _NOTHING


class Exclusive(ExplicitBlock):
    version = object()
    """Replaced as each such block ends, since it may have changed a model."""

    def release(self) -> None:
        Exclusive.version = object()
        super().release()


def alone_in(*targets: Any, what: str) -> Claim:
    """Return a block that keeps other requests' calls out of `targets`. `what` names it in messages."""
    return InheritedBlock(models, access_of_block(*targets), what)  # now, because the block may take the model apart
