"""The interceptor on `Module` itself, and the wrapper of its subclasses' generator methods."""

import sys
from _thread import get_ident
from collections.abc import Callable, Generator
from inspect import isgeneratorfunction
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from ftsafe._libraries import home_of_class
from ftsafe._models import facts
from ftsafe._models.interceptors import SLOT, Interceptor, PlainInterceptor, Slot
from ftsafe._models.methods import Run, begin_running_methods, may_be_a_method, watch_methods
from ftsafe._models.sole_use import claim_for
from ftsafe._overrides.propagation import propagation_hooks
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._patching.subclasses import wrap_in_subclasses
from ftsafe._settings.flows import note_use, setters
from ftsafe._sync.request import blocks
from ftsafe._torch import names
from ftsafe._torch.eager import never_compiled, stays_eager

_get_blocks: Callable[[], Any] = blocks.get


def cover_every_module(patch: Patch) -> None:
    expect(Module, names.OUTER_CALL, SLOT)
    patch.on_undo(propagation_hooks.use())
    patch.set(Module, SLOT, _Interceptor())
    watch_methods(patch)
    wrap_in_subclasses(patch, Module, _choose, Module.__mro__, mark=stays_eager, generators=True)


class _CompiledInterceptor(PlainInterceptor):
    __slots__ = ()

    def __bool__(self) -> bool:
        return True


class _Interceptor(Slot):
    @never_compiled
    def __get__(self, module: Module | None, kind: type | None = None) -> Any:
        if module is None:
            return None
        compiled = module.__dict__.get(SLOT)
        if is_dynamo_compiling():
            return compiled
        for block in _get_blocks():  # this is all that a layer pays inside a call
            if id(module) in block.inside and block.thread == get_ident():
                return compiled
        if type(module).__qualname__ in facts.only_functions:
            return compiled
        if compiled is None:
            return PlainInterceptor(_call_any_module, module, None)
        return compiled if type(compiled) is Interceptor else _CompiledInterceptor(_call_any_module, module, compiled)


@stays_eager
def _call_any_module(module: Module, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = compiled or getattr(module, names.CALL)
    claim = _claim_for(module, args, kwargs)
    if claim is None:
        return function(*args, **kwargs)
    has_returned = False
    try:
        try:
            claim.begin()
            result = function(*args, **kwargs)
            has_returned = True
        except BaseException as error:
            claim.abandon_inner_claims(error)
            raise
        finally:
            claim.end(has_returned=has_returned)
    except BaseException as error:  # an interruption may have cut `end` short
        claim.abandon(error)
        raise
    return result


@never_compiled
def _claim_for(module: Module, args: Any, kwargs: Any) -> Any:
    if setters:
        note_use()
    begin_running_methods()
    return claim_for(module, "forward", args, kwargs)


def _choose(kind: type, name: str, method: FunctionType) -> Function | None:
    is_inherited = name != "forward" and hasattr(Module, name)
    if not isgeneratorfunction(method) or is_inherited or not may_be_a_method(home_of_class(kind)):
        return None

    @stays_eager
    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if is_dynamo_compiling() or not args or not isinstance(args[0], Module):  # a mixin serves other classes too
            return (yield from method(*args, **kwargs))
        run, frame = _run_of(args[0], name), sys._getframe()
        try:
            run.start(frame)
            result = yield from method(*args, **kwargs)
        except BaseException as error:
            run.end(frame, None if type(error) is GeneratorExit else error)
            raise
        else:
            run.end(frame, None)
        finally:
            del frame
        return result

    return generate


@never_compiled
def _run_of(module: Module, name: str) -> Run:
    return Run(module, name)


never_compiled(Run.start)
never_compiled(Run.end)
