"""Protect an object that no shim knows, and say why an object's calls take turns.

Nothing is stored on the object, so that its pickle stays as it is. Its class's methods are wrapped instead, and pass
every other instance through.
"""

import sys
from collections.abc import Iterable
from functools import cache
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from types import FunctionType
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from ftsafe._errors import warn
from ftsafe._libraries import is_from_a_library
from ftsafe._models import facts, watching
from ftsafe._models.contents import can_be_a_part
from ftsafe._models.exclusive import check_model
from ftsafe._models.gate import call_locked, generate_locked, is_covered
from ftsafe._models.history import histories, reference_to
from ftsafe._models.interceptors import add_interceptors, covers_every_module, is_intercepted
from ftsafe._models.parts import Parts, forget_parts
from ftsafe._models.scan import possible_writes, scripted_writes
from ftsafe._models.sole_use import mark_shared
from ftsafe._models.tree import Tree
from ftsafe._overrides.propagation import propagation_hooks
from ftsafe._patching.patch import Function
from ftsafe._patching.subclasses import is_wrapped, wrapper_of_classes
from ftsafe._torch.eager import stays_eager

Shared = TypeVar("Shared")
_SPECIAL_CALLS = ("__call__", "__getitem__", "__setitem__", "__delitem__", "__next__")


def share(obj: Shared, /, *, harmless: Iterable[str] = ()) -> Shared:
    """Let threads call `obj`, a module or any Python object, and each get the result that it would get alone.

    Each public method, and `obj(...)`, is a call. Calls that only read run in parallel, and those that write take
    turns. Writes to the attributes that `harmless` names, at any depth, take none. Returns `obj` itself, with its
    type, pickle and `state_dict` unchanged; copies are not shared. Call it before threads start, and before taking
    bound methods from `obj`. It does not need `install()`.
    """
    names = _names_in(harmless)
    methods = _methods_of(obj)
    if not isinstance(obj, Module) and (isinstance(obj, type) or not methods):
        what = f"the class {obj.__name__}" if isinstance(obj, type) else f"a {type(obj).__name__}"
        raise TypeError(
            f"share() takes a torch module or an object with public methods written in Python, not {what}. "
            "Share an object that holds it."
        )
    history = histories[obj]
    if not history.is_shared and (awaited := sorted(name for name, method in methods.items() if _is_async(method))):
        warn(
            f"share() does not protect the async methods of {history.name} ({', '.join(awaited)}), only the methods "
            "that they call. If one writes to the object, call it inside `async with ftsafe.exclusive(obj)`."
        )
    if not can_be_a_part(obj):  # a tokenizer has a shim of its own, and a queue needs none
        return obj
    _follow_handed_off_work()
    _wrap_methods(type(obj))
    if isinstance(obj, Module) and not is_intercepted(obj):
        add_interceptors(obj, with_layers=False)
    if isinstance(obj, Module):
        mark_shared(obj)
    history.harmless |= names
    history.is_shared = True
    forget_parts({id(obj)})
    return obj


def takes_turns(model: Any, /, **options: Any) -> list[str]:
    """Return why calls of `model` with these keyword arguments take turns, or an empty list if they do not.

    Before the first such call, that includes each store in its code. It warns if there are reasons that nothing
    enforces, because `model` is not shared.
    """
    check_model(model, "takes_turns")
    history = histories[model]
    (parts := Parts(reference_to(model))).complete()
    names = {name for name, value in options.items() if value is not None}
    flags = {name for name, value in options.items() if value is True}
    known = [each for each in list(history.signatures.values()) if names <= each.names and flags == each.flags & names]
    reasons = {*scripted_writes(parts), *(reason for each in known for reason in each.why)}
    is_blind = not watching.is_available()
    # Code that no call has run yet is judged by the coarse scan.
    if is_blind or all(each.is_new for each in known) or not parts.own_classes <= history.parts.own_classes:
        for entry in _main_entries(model).union(each.entry for each in known):
            reasons.update(possible_writes(model, parts, entry, options, with_rare=is_blind))
    if isinstance(model, Module):
        is_gated = covers_every_module() or is_intercepted(model)
    else:
        is_gated = is_wrapped(type(model).__call__)
    if reasons and not (is_gated or history.is_shared or Tree(model).hooks):
        warn(f"Calls of this {history.name} should take turns, but nothing makes them. Give it to ftsafe.share().")
    return sorted(reasons)


def _main_entries(model: Any) -> set[str]:
    """Return the usual ways to call an object or, if it has none of them, all of its methods."""
    usual = ("forward", "generate", "encode", "decode") if isinstance(model, Module) else ("__call__",)
    defined = {name for kind in type(model).__mro__ if kind is not Module for name in vars(kind)}
    return defined.intersection(usual) or {name for name, each in _methods_of(model).items() if not _is_async(each)}


def _names_in(harmless: Iterable[str]) -> frozenset[str]:
    names = [harmless] if isinstance(harmless, str) or not isinstance(harmless, Iterable) else list(harmless)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"harmless takes the names of attributes, not {name!r}")
        if not name.isidentifier():
            raise ValueError(f"harmless takes the plain names of attributes, which count at any depth, not {name!r}")
    return frozenset(names)


def _methods_of(obj: object) -> dict[str, FunctionType]:
    return {
        name: method
        for kind in reversed(type(obj).__mro__)
        for name, method in vars(kind).copy().items()
        if type(method) is FunctionType and _is_a_call(kind, name, is_module=isinstance(obj, Module))
    }


def _is_async(method: Function) -> bool:
    return iscoroutinefunction(method) or isasyncgenfunction(method)


def _is_a_call(kind: type, name: str, *, is_module: bool) -> bool:
    """What every module or every library model has is left alone: far more objects than the shared one use it."""
    home = str(kind.__module__)
    if home.partition(".")[0] in ("torch", *sys.stdlib_module_names):
        return False
    if is_module and is_from_a_library(home) and not name.startswith(("generate", "encode", "decode", "predict")):
        return False
    return not name.startswith("_") or name in _SPECIAL_CALLS


def _choose(kind: type, name: str, method: FunctionType) -> Function | None:
    is_module = issubclass(kind, Module) or kind.__name__.endswith("Mixin")
    if not _is_a_call(kind, name, is_module=is_module and kind.__name__ not in facts.pipeline_helpers):
        return None
    call, by_id = generate_locked if isgeneratorfunction(method) else call_locked, histories.by_id
    # A `__del__` may call a method after this module's globals have gone.
    is_compiling, is_finalizing = is_dynamo_compiling, sys.is_finalizing

    @stays_eager
    def shared(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or is_finalizing():
            return method(*args, **kwargs)
        if not args or (history := by_id.get(id(args[0]))) is None:
            return method(*args, **kwargs)
        if not history.is_shared or (call is call_locked and is_covered(args[0])):
            return method(*args, **kwargs)
        return call(args[0], name, method, args[1:], kwargs)

    return shared


_wrap_methods = wrapper_of_classes(object, _choose, stays_eager)
_follow_handed_off_work = cache(propagation_hooks.use)
