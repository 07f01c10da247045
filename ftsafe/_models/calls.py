"""A call's or a block's way through the turnstile.

The innermost claim lies in a layer, so work that a call hands to another thread counts as a part of it. An
explicit block's layer is a lock, which only `ftsafe.carry` lends.

The gate stays outside compiled code. Under `torch.compile(model)` it runs eagerly around the compiled forward; traced
as a part of a larger compiled function, it is left out.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import current_thread, get_ident
from time import monotonic
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from ftsafe._models.access_sets import needs_of_block, needs_of_call
from ftsafe._models.conditions import may_write
from ftsafe._models.turnstile import Claim, Needs, turnstile
from ftsafe._overrides.propagation import propagation_hooks
from ftsafe._sync.request import Block, lookup
from ftsafe._torch.eager import never_compiled

Function = TypeVar("Function", bound=Callable[..., Any])

_CLAIM = "the innermost claim on a model"
SURVEY_LIFETIME = 0.05
"""For how many seconds overlapping calls may share one survey. It bounds how long a change goes unnoticed that was
made under running calls, without `exclusive`."""


def stays_eager(function: Function) -> Function:
    """Have dynamo run a function as it is, and still compile what it calls, or inline it into a compiled caller."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


never_compiled(is_dynamo_compiling)


class _Survey(NamedTuple):
    needs: Needs
    changes: int
    expiry: float


class _Call(Claim):
    survey: _Survey | None = None

    def __init__(self, parent: Claim | None, target: Any, entry: str, options: dict[str, Any]) -> None:
        Claim.__init__(self, parent)
        self.target = target
        self.entry = entry
        self.options = options
        self.layer = Block({_CLAIM: self})

    def assess(self) -> Needs:
        changes, now = turnstile.changes, monotonic()
        # Walking modules that another thread is running costs a small model several percent, in contended
        # reference counts. So take over what a like call has just found, if it is still inside.
        for other in turnstile.inside():
            survey = other.survey if type(other) is _Call else None
            if survey and survey.changes == changes and now < survey.expiry and self._is_like(other):
                break
        else:
            survey = _Survey(needs_of_call(self.target, self.entry, self.options), changes, now + SURVEY_LIFETIME)
        self.survey = survey
        return survey.needs

    def _is_like(self, other: Any) -> bool:
        return (
            other.target is self.target
            and other.entry == self.entry
            and other.parent is self.parent is None
            and other.options.keys() == self.options.keys()
            and all(map(_are_alike, other.options.values(), map(self.options.get, other.options)))
        )

    def describe(self) -> str:
        return f"{type(self.target).__name__}.{self.entry}()"

    def covers(self, inner: Any, options: dict[str, Any]) -> bool:
        """Say whether a forward of `inner` needs no more than this call has."""
        if may_write(options):
            return id(inner) in self.needs.writes
        # The first two tests spare a thread that is alone the survey.
        return inner is self.target or inner in _children(self.target) or id(inner) in self.needs.reads

    @never_compiled
    def begin(self) -> None:
        if not _is_autograd_worker():
            turnstile.enter(self)
        self.layer.open()

    @never_compiled
    def end(self) -> None:
        turnstile.leave(self)
        self.layer.close()


def _are_alike(first: object, second: object) -> bool:
    """Say whether two values of an option are sure to make a call store the same things."""
    return type(first) is type(second) is torch.Tensor or (first is second and type(first) in (bool, NoneType))


def _children(module: Any) -> Any:
    return module.__dict__.get("_modules", {}).values()


def _is_autograd_worker() -> bool:
    """A device's autograd thread recomputes checkpoints for a caller of `backward()` who may hold the model."""
    return torch._C._current_graph_task_id() != -1 and type(current_thread()).__name__ == "_DummyThread"


@never_compiled
def _call_for(target: Any, entry: str, options: dict[str, Any]) -> _Call | None:
    outer = lookup(_CLAIM)
    if type(outer) is not _Call:
        return _Call(outer, target, entry, options)
    if outer.thread == get_ident():
        return None if entry == "forward" and outer.covers(target, options) else _Call(outer, target, entry, options)
    # Handed off. A call of a layer is a part of the caller's work, but a call of the whole model is a new request.
    call = _Call(outer, target, entry, options)
    above: Claim | None = outer
    while type(above) is _Call:
        if above.target is target:
            call.parent, call.possible_parent = above.parent, outer
        above = above.parent
    return call


@stays_eager
def through_gate(target: Any, entry: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Return `function(target, *args, **kwargs)`, called in its turn as `target`'s method `entry`."""
    call = None if is_dynamo_compiling() else _call_for(target, entry, kwargs)
    if call is None:
        return function(target, *args, **kwargs)
    try:
        call.begin()
        return function(target, *args, **kwargs)
    finally:
        call.end()


class _Block(Claim):
    def __init__(self, targets: tuple[Any, ...], what: str, is_explicit: bool) -> None:
        super().__init__(lookup(_CLAIM))
        self._targets = targets
        self._what = what
        self.is_explicit = is_explicit
        self._needs = self.assess()  # now, because the block may take the model apart

    def assess(self) -> Needs:
        return needs_of_block(*self._targets)

    def describe(self) -> str:
        return self._what


@contextmanager
def alone_in(*targets: Any, what: str, is_explicit: bool = False, timeout: float | None = None) -> Iterator[None]:
    """Keep other threads' calls out of `targets` for a block. `what` names the block in messages."""
    claim = _Block(targets, what, is_explicit)
    layer = Block({_CLAIM: claim}, is_lock=is_explicit)
    try:
        turnstile.enter(claim, timeout)
        layer.open()
        propagation_hooks.use_for(layer)
        yield
    finally:
        turnstile.leave(claim)
        layer.close()
