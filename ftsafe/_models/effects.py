"""What a call of code that is not watched is about to change, judged by the real callee and its real first operand."""

import sys
from functools import lru_cache, partial
from inspect import signature
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import torch

from ftsafe._code.expressions import ANYTHING, Expression, Form, Site, constant
from ftsafe._code.mutators import changes_its_argument, changes_its_receiver
from ftsafe._code.resolver import UNKNOWN, Target, is_array, targets, value_of
from ftsafe._libraries import home_of_class
from ftsafe._process.interrupts import suppress
from ftsafe._torch.tensors import written_arguments

_NORMS = {"batch_norm", "instance_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
"""They update their fourth and fifth arguments if the sixth is true, which neither name nor schema says."""
_FILL_A_BUFFER = {"readinto", "recv_into", "pack_into"}


class Effect(NamedTuple):
    name: str
    operand: Any = UNKNOWN
    """What it changes, where the event has given that."""
    is_receiver: bool = False
    others: tuple[tuple[int, str], ...] = ()
    """The position, or -1, and the keyword of each other argument that it changes."""


def effect_of(callee: Any, first: Any, site: Site) -> Effect | None:
    """`first` is the first argument, or the receiver of a method that is not bound."""
    kind, receiver = type(callee), UNKNOWN
    if kind is partial:
        if (out := callee.keywords.get("out")) is not None:
            return Effect("out", out)
        return effect_of(callee.func, callee.args[0] if callee.args else first, site)
    if kind in (MethodDescriptorType, WrapperDescriptorType):
        receiver = first
    elif kind in (BuiltinFunctionType, MethodWrapperType, MethodType):
        if (bound := callee.__self__) is not None and not issubclass(type(bound), (ModuleType, type)):
            receiver = bound
    elif kind is FunctionType:
        receiver = first if callee.__code__.co_varnames[:1] == ("self",) else UNKNOWN
    elif "cython_function" in kind.__name__:
        receiver = first if "." in callee.__qualname__ else UNKNOWN
    elif home_of_class(kind).startswith("torch."):
        written = written_arguments(callee)
        count, keywords = len(site.arguments), site.keywords
        given = [each for each in written if each[0] >= 0 or each[1] in keywords or "**" in keywords]
        return Effect("operator", others=tuple(given)) if given and (count or keywords) else None
    elif not home_of_class(kind).startswith("numpy"):
        return Effect("out", others=((-1, "out"),)) if "out" in site.keywords else None
    name = str(getattr(callee, "__name__", ""))
    if name in _FILL_A_BUFFER:
        return Effect(name, others=((int(name == "pack_into" and receiver is UNKNOWN), "buffer"),))
    if receiver is not UNKNOWN and name not in ("shuffle", "at"):
        is_tensor = issubclass(type(receiver), torch.Tensor)
        if changes_its_receiver(name) and (not is_tensor or name.endswith(("_", "module_load"))):
            return Effect(name, receiver, is_receiver=True)
    elif receiver is not UNKNOWN:
        return Effect(name, others=((0, "x"),)) if name == "shuffle" or _is_ufunc(receiver) else None
    elif changes_its_argument(name) and not _is_ufunc(callee) and not _is_torchs_put(callee, name):
        return Effect(name, first, others=((1, "t2"),) * (name == "swap_tensors"))
    elif name in _NORMS and kind is BuiltinFunctionType:
        return Effect(name, others=((3, "running_mean"), (4, "running_var")))
    return _output_of(callee, name, site, receiver)


def _is_ufunc(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ufunc", None)


def _is_torchs_put(callee: Any, name: str) -> bool:
    return name == "put" and type(callee) is BuiltinFunctionType  # unlike numpy's, it returns a copy


def _output_of(callee: Any, name: str, site: Site, receiver: Any) -> Effect | None:
    position, count = -1, len(site.arguments)
    is_starred = any(each.form is Form.STARRED for each in site.arguments)
    if _is_ufunc(callee):
        outputs = range(callee.nin, callee.nargs) if is_starred or count > callee.nin else (-1,)
        others = tuple((each, "out") for each in outputs)
        return Effect(name, others=others) if outputs[0] >= 0 or site.keywords.keys() & {"out", "**"} else None
    is_function = receiver is UNKNOWN
    if is_array(receiver) or (is_function and str(getattr(callee, "__module__", "")).startswith("numpy")):
        # An array's method takes what numpy's function of that name does, but for the array.
        if (position := _position_of_out(callee if is_function else vars(sys.modules["numpy"]).get(name))) > 0:
            position -= not is_function
        position = position if is_starred or count > position else -1
    # Only a function is known to take `out` from a mapping. Methods are handed `**kwargs` at every turn.
    has_keyword = "out" in site.keywords or ("**" in site.keywords and is_function)
    return Effect(name, others=((position, "out"),)) if position >= 0 or has_keyword else None


@lru_cache(maxsize=1024)
def _position_of_out(function: Any) -> int:
    with suppress(ValueError, TypeError):
        return list(signature(function).parameters).index("out")
    return 2 if getattr(function, "__name__", "") == "dot" else -1  # older releases give no signature for it


def changed_by(effect: Effect, site: Site, frame: FrameType) -> list[Target]:
    """Return the other arguments that a call changes."""
    if effect.name in _NORMS and value_of(_argument(site, frame, 5, "training"), frame) is False:
        return []
    found = []
    for position, keyword in effect.others:
        argument = _argument(site, frame, position, keyword)
        for each in argument.operands if argument.form is Form.DISPLAY else (argument,):
            found += targets(each, frame)
    return found


def variables_of(effect: Effect, site: Site) -> tuple[tuple[str, ...], str] | None:
    """If a norm is given plain variables, name those that it changes and the one that decides whether it does."""
    given = site.arguments[3:6] if effect.name in _NORMS else ()
    if len(given) < 3 or any(each.form is Form.STARRED for each in site.arguments):
        return None
    return ((given[0].name, given[1].name), given[2].name) if all(each.form is Form.LOCAL for each in given) else None


def _argument(site: Site, frame: FrameType, position: int, keyword: str) -> Expression:
    """Return an argument however it was passed, or the constant None if it was not."""
    if keyword in site.keywords:
        return site.keywords[keyword]
    arguments: list[Expression] = []
    for each in site.arguments if position >= 0 else ():
        if each.form is not Form.STARRED:
            arguments.append(each)
        elif type(packed := value_of(each.operands[0], frame)) in (tuple, list):
            arguments += map(constant, packed)
        elif len(arguments) <= position:
            return ANYTHING
    if 0 <= position < len(arguments):
        return arguments[position]
    mappings = targets(site.keywords["**"], frame) if "**" in site.keywords else []
    given = (dict.get(each.value, keyword) for each in mappings if each.is_exact and issubclass(type(each.value), dict))
    return constant(next((value for value in given if value is not None), None))
