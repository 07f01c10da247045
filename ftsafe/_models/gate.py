"""The way into a shared object: each intercepted call comes here, and gets a claim unless an outer call covers it.

The lock stays outside compiled code. Under `torch.compile(model)` it is taken eagerly around the compiled forward;
traced as a part of a larger compiled function, it is left out.
"""

from _thread import get_ident
from collections.abc import Callable, Generator
from functools import partial
from inspect import GEN_CREATED, getgeneratorstate
from types import GeneratorType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from ftsafe._models import barriers, watching
from ftsafe._models.calls import Call, running_calls
from ftsafe._models.model_claim import ModelClaim
from ftsafe._overrides.propagation import LOAN
from ftsafe._settings.flows import note_use, setters
from ftsafe._sync import request
from ftsafe._sync.generators import follow_generator
from ftsafe._torch.eager import never_compiled, stays_eager

_get_blocks = request.blocks.get
before_a_call: list[Callable[[], None]] = []
"""For `methods`, which may find that the caller has to be a call first."""
never_compiled(is_dynamo_compiling)
never_compiled(Call.abandon_inner_claims)
watching.listen(**barriers.CALLBACKS)


@never_compiled
def is_covered(target: Any) -> bool:
    """Say, quickly, whether a call of `target` is a part of the call that this thread is in."""
    stack: Any = _get_blocks()
    return bool(stack) and type(top := stack[0]) is Call and id(target) in top.inside and top.thread == get_ident()


def outermost_call_with(target: Any) -> Call | None:
    return next((call for call in running_calls() if id(target) in call.parts.keys), None)


@never_compiled
def _call_for(target: Any, entry: str, args: Any, options: dict[str, Any], *, lasts: bool = False) -> Call | None:
    if setters:
        note_use()
    for step in before_a_call:
        step()
    return call_for(target, entry, args, options, lasts=lasts)


def call_for(target: Any, entry: str, args: Any, options: dict[str, Any], *, lasts: bool = False) -> Call | None:
    """Return the claim that a call needs, if any. One that `lasts` may outlive the call that made it."""
    for outer in _get_blocks():
        if outer.is_open and isinstance(outer, ModelClaim):
            break
    else:
        return Call(target, entry, args, options, None)
    thread, calls = get_ident(), running_calls()
    if not lasts and any(id(target) in each.inside and each.thread == thread for each in calls):
        return None
    call = Call(target, entry, args, options, calls[-1] if calls else None)
    if outer.thread != thread:
        # Handed off. A call of a layer is a part of the caller's work, but a call of the whole model is a new request.
        claims = inherited_calls()
        for position, above in enumerate(claims):
            if above.target is target:
                call.strangers = tuple(claims[: position + 1])
    return call


def inherited_calls() -> list[ModelClaim]:
    """Return the calls that the running code is inside, innermost first, but for those that were lent to it."""
    stack = request.current()
    return [block for block in stack[: stack.index(LOAN) if LOAN in stack else None] if isinstance(block, ModelClaim)]


@stays_eager
def call_locked(target: Any, entry: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Return `function(target, *args, **kwargs)`, called under the lock as `target`'s method `entry`."""
    call = None if is_dynamo_compiling() else _call_for(target, entry, args, kwargs)
    if call is None:
        return function(target, *args, **kwargs)
    has_returned = False
    try:
        try:
            call.begin()
            for name in call.signature.other_models:
                function = _also_inside(kwargs.get(name), function)
            result = function(target, *args, **kwargs)
            has_returned = True
        except BaseException as error:
            call.abandon_inner_claims(error)
            raise
        finally:
            call.end(has_returned=has_returned)
    except BaseException as error:  # an interruption may have cut `end` short
        call.abandon(error)
        raise
    if type(result) is GeneratorType and getgeneratorstate(result) == GEN_CREATED:  # its work is still to come
        return generate_locked(target, entry, lambda *_, **__: result, (), {"iterating": True})
    return result


@never_compiled
def _also_inside(other: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a second model, such as a draft model, shared for the length of the call as well."""

    @stays_eager
    def inside(*args: Any, **kwargs: Any) -> Any:
        return call_locked(other, "generate", partial(_ignoring_the_first, partial(function, *args, **kwargs)), (), {})

    return inside if isinstance(other, Module) else function


@stays_eager
def _ignoring_the_first(function: Callable[[], Any], _: object) -> Any:
    return function()


class _ForAGenerator:
    @never_compiled
    def __init__(self, call: Call) -> None:
        self._call = call

    @never_compiled
    def __enter__(self) -> None:
        self._call.begin()
        follow_generator(self._call)

    @never_compiled
    def __exit__(self, error: object, *_: object) -> None:
        self._call.end(has_returned=error in (None, GeneratorExit))


@stays_eager
def generate_locked(
    target: Any, entry: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Generator[Any, Any, Any]:
    """`call_locked` for a generator, whose call lasts from its first step until it ends or is closed."""
    call = None if is_dynamo_compiling() else _call_for(target, entry, args, kwargs, lasts=True)
    if call is None:
        return (yield from function(target, *args, **kwargs))
    try:
        with _ForAGenerator(call):
            return (yield from function(target, *args, **kwargs))
    except BaseException as error:
        call.abandon(error)
        raise
