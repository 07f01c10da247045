"""Where calls are intercepted.

`module(...)` runs `module._compiled_call_impl` if that is not None: the slot that `Module.compile()` fills, and that
pickling drops. An interceptor sits there, so `__call__` and `forward` stay upstream's own for dynamo, export, fx, jit
and `inspect`, and a module without one pays nothing. Library classes get it as a descriptor, and other modules one at
a time. Methods that do not go through `__call__`, such as `generate`, are wrapped.
"""

import re
from _thread import get_ident
from collections.abc import Callable
from functools import cache, partial
from inspect import isgeneratorfunction
from types import FunctionType, NoneType
from typing import Any
from weakref import finalize, ref

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from ftsafe._code.resolver import class_attribute
from ftsafe._models.calls import Call
from ftsafe._models.gate import call_locked, generate_locked, is_covered
from ftsafe._overrides.propagation import propagation_hooks
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._patching.subclasses import wrap_in_subclasses
from ftsafe._process.fork import LeafLock
from ftsafe._sync.request import blocks
from ftsafe._torch import names
from ftsafe._torch.eager import never_compiled, stays_eager
from ftsafe._torch.scripted import ignore_when_scripting

SLOT = names.COMPILED_CALL
MODEL_ENTRIES = r"generate(_\w+)?|encode|decode|get_\w+_features"

_lock = LeafLock()
_get_blocks: Callable[[], Any] = blocks.get


class Interceptor:
    has_drained = False
    """Whether the calls that began before this interceptor was there are known to have ended."""
    users = 0
    stop_propagating: Callable[[], object]

    def __init__(self, module: Module, compiled: Function | None) -> None:
        self.module = ref(module)
        self.compiled = compiled

    @stays_eager
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if not is_dynamo_compiling() and is_covered(module):
            return self._behind(module, *args, **kwargs)
        return call_locked(module, "forward", self._behind, args, kwargs)

    @stays_eager
    def _behind(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.compiled is not None:
            return self.compiled(*args, **kwargs)
        # Unbound, because `in_flight` takes each bound `_call_impl` for a call that met no interceptor.
        return getattr(type(module), names.CALL)(module, *args, **kwargs)

    def __bool__(self) -> bool:  # peft reads the slot to learn whether a model is compiled
        return bool(self.compiled)

    def __reduce__(self) -> tuple[Any, ...]:  # for classes whose __getstate__ does not drop the slot
        return NoneType, ()


@stays_eager
def _forward_call_locked(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_locked(module, "forward", getattr(type(module), names.CALL), args, kwargs)


class PlainInterceptor(partial[Any]):
    """An `Interceptor` for one call of an uncompiled module. Each call makes two, so they are made and called in C."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return NoneType, ()


class Slot:
    """A base for descriptors that take the slot's place. What `Module.compile()` puts there stays where it was."""

    def __set__(self, module: Module, compiled: Function | None) -> None:
        module.__dict__[SLOT] = compiled

    def __delete__(self, module: Module) -> None:
        del module.__dict__[SLOT]


class _ClassInterceptor(Slot):
    @never_compiled
    def __get__(self, module: Module | None, kind: type | None = None) -> Any:
        if module is None:
            return None
        compiled = module.__dict__.get(SLOT)
        if is_dynamo_compiling():
            return compiled
        # `is_covered`, spelled out: this is all that a model pays for each step of its `generate`.
        stack = _get_blocks()
        if stack and type(top := stack[0]) is Call and id(module) in top.inside and top.thread == get_ident():
            return compiled
        return PlainInterceptor(_forward_call_locked, module) if compiled is None else Interceptor(module, compiled)


def gate_models(patch: Patch, base: type, entries: str = MODEL_ENTRIES) -> None:
    """Send calls of every module of class `base`, and of its methods that match `entries`, through the gate."""
    expect(Module, names.OUTER_CALL, SLOT)
    patch.set(base, SLOT, _ClassInterceptor())
    gate_methods(patch, base, entries)


def gate_methods(patch: Patch, base: type, entries: str, call: Function = call_locked) -> None:
    """Send the methods that match `entries` through the gate, in `base`, its subclasses and their mixins."""
    is_entry = re.compile(entries).fullmatch

    def choose(kind: type, name: str, method: FunctionType) -> Function | None:
        if not is_entry(name) or (isgeneratorfunction(method) and call is not call_locked):
            return None
        return _gated(name, method, base, generate_locked if isgeneratorfunction(method) else call)

    patch.on_undo(propagation_hooks.use())
    wrap_in_subclasses(patch, base, choose, leave_out=Module.__mro__, by_name=True, mark=stays_eager, generators=True)


def _gated(entry: str, method: Function, base: type, call: Function) -> Function:
    @stays_eager
    def gated(*args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], base):  # a mixin serves other classes too
            return method(*args, **kwargs)
        return call(args[0], entry, method, args[1:], kwargs)

    return gated


def is_intercepted(module: Module) -> bool:
    """Say whether each call of the module passes the gate, even while only one request uses it."""
    return has_class_interceptor(type(module)) or isinstance(vars(module).get(SLOT), Interceptor)


def add_interceptors(root: Module, *, with_layers: bool = True) -> list[Interceptor]:
    """Give `root` and its descendants an interceptor, down to those whose class has one. Return them.

    They stay for good, unless the caller gives them to `remove_interceptors`.
    """
    interceptors, seen, pending = [], set(), [root]
    for module in pending:
        if module is None or id(module) in seen or has_class_interceptor(type(module)):
            continue
        seen.add(id(module))
        state = vars(module)
        with _lock:
            if not isinstance(interceptor := state.get(SLOT), Interceptor):
                interceptor = state[SLOT] = Interceptor(module, interceptor)
                # A call may hand its layers to other threads, and is too short to arrange for that itself.
                interceptor.stop_propagating = finalize(module, propagation_hooks.use())
            interceptor.users += 1
        interceptors.append(interceptor)
        pending += state[names.CHILDREN].values() if with_layers else ()
    if interceptors:
        _keep_interceptors_from_data_parallel()
        ignore_when_scripting(SLOT)
    return interceptors


def remove_interceptors(interceptors: list[Interceptor]) -> None:
    for interceptor in interceptors:
        with _lock:
            interceptor.users -= 1
            if interceptor.users or (module := interceptor.module()) is None:
                continue
            interceptor.stop_propagating()
            if vars(module).get(SLOT) is interceptor:
                del module.__dict__[SLOT]
                if interceptor.compiled is not None:
                    module.__dict__[SLOT] = interceptor.compiled


def has_class_interceptor(kind: type) -> bool:
    return isinstance(class_attribute(kind, SLOT), _ClassInterceptor)


def covers_every_module() -> bool:
    return vars(Module).get(SLOT) is not None


@cache
def _keep_interceptors_from_data_parallel() -> None:
    """DataParallel copies a module's `__dict__`, and a copied interceptor would lead to the original."""

    def without_interceptor(replicate: Function) -> Function:
        def replicate_without_interceptor(*args: Any, **kwargs: Any) -> Any:
            replica = replicate(*args, **kwargs)
            if isinstance(vars(replica).get(SLOT), Interceptor):
                del replica.__dict__[SLOT]
            return replica

        return replicate_without_interceptor

    Patch().wrap(Module, names.REPLICATE, without_interceptor)
