"""The objects that an operand stands for, in a frame that is about to use it.

Nothing here runs the program's own code, such as a property or `__getattr__`. Where only that could tell, the answer is
inexact: the operand is something that a known object gave out or, failing that, unknown.
"""

import builtins
import dis
import sys
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple
from weakref import ref

from ftsafe._code.bytecode import read
from ftsafe._code.expressions import Action, Expression, Form
from ftsafe._process.interrupts import suppress
from ftsafe._torch import watched

UNKNOWN: Any = object()
_DESCRIPTIONS = ("shape", "dtype", "device", "ndim")
_FEW_ITEMS = 64
_NO_ATTRIBUTES: dict[str, Any] = {}


class Target(NamedTuple):
    value: Any
    trail: tuple[tuple[Any, str], ...] = ()
    """The objects on the way to it, each with the attribute that led on, or "" for an item."""
    is_exact: bool = True
    """If not, the operand is something that `value` leads to, such as a view of a tensor."""


_ANYWHERE = Target(UNKNOWN, is_exact=False)


def value_of(expression: Expression, frame: FrameType) -> Any:
    """Return the one object that an expression gives, or UNKNOWN."""
    form, operands = expression.form, expression.operands
    if form in (Form.DISPLAY, Form.TEXT):
        parts = [value_of(part, frame) for part in operands]
        if form is Form.TEXT:
            return "".join(map(str, parts)) if {str, int}.issuperset(map(type, parts)) else UNKNOWN
        is_known = expression.name is not dict and all(part is not UNKNOWN for part in parts)
        return expression.name(parts) if is_known else UNKNOWN
    if form is Form.CALL and len(operands) == 2 and value_of(operands[0], frame) is len:
        sized = value_of(operands[1], frame)
        if type(sized) in (list, tuple, dict, set, str):
            return len(sized)
        return (watched.describe(sized, "shape") or [UNKNOWN])[0] if watched.is_tensor(sized) else UNKNOWN
    found = [] if form in (Form.EITHER, Form.COMPUTED) else targets(expression, frame)
    return found[0].value if len(found) == 1 and found[0].is_exact else UNKNOWN


def targets(expression: Expression, frame: FrameType) -> list[Target]:
    """Return all that an expression may stand for, but for objects that the function has just made."""
    form, name, operands = expression.form, expression.name, expression.operands
    if form is Form.LOCAL:
        value = frame.f_locals.get(name, UNKNOWN) if can_read_variables(frame.f_code, frame.f_lasti) else UNKNOWN
        return [Target(value, (), value is not UNKNOWN)]
    if form is Form.ATTRIBUTE:
        return [_attribute(owner, name) for owner in targets(operands[0], frame)]
    if form is Form.CONSTANT:
        return [Target(name)]
    if form is Form.GLOBAL:
        value = frame.f_globals.get(name, vars(builtins).get(name, UNKNOWN))
        return [Target(value, (), value is not UNKNOWN)]
    if form is Form.ITEM:
        key = value_of(operands[1], frame)
        return [each for owner in _holders(operands[0], frame) for each in _items(owner, key)]
    if form is Form.EITHER:
        return [each for choice in operands for each in targets(choice, frame)]
    if form is Form.CALL:
        return _results(operands, frame)
    if form is Form.COMPUTED and not expression.is_fresh:  # an operator that works in place gives its left operand
        return targets(operands[0], frame)
    return [] if expression.is_fresh else [_ANYWHERE]


def _holders(expression: Expression, frame: FrameType) -> list[Target]:
    """`targets`, for an expression that is looked into. A new container may hold old objects."""
    if expression.form is Form.DISPLAY:
        parts = (each.operands[0] if each.form is Form.STARRED else each for each in expression.operands)
        return [each._replace(is_exact=False) for part in parts for each in _holders(part, frame)]
    return targets(expression, frame) or [_ANYWHERE]


def _results(operands: tuple[Expression, ...], frame: FrameType) -> list[Target]:
    callee, *arguments = operands
    function = value_of(callee, frame)
    if function is super and arguments:
        return targets(arguments[-1], frame)
    if function is type and len(arguments) == 1:
        return [_attribute(owner, "__class__") for owner in targets(arguments[0], frame)]
    if function is vars and arguments:
        return [_attribute(owner, "__dict__") for owner in targets(arguments[0], frame)]
    if function is getattr and len(arguments) > 1 and type(name := value_of(arguments[1], frame)) is str:
        found = [_attribute(owner, name) for owner in targets(arguments[0], frame)]
        return found + [each for default in arguments[2:] for each in targets(default, frame)]
    if type(function) is ref:
        return [Target(function())]
    if function is globals or function is locals:
        return [Target({})]
    if callee.form is Form.ATTRIBUTE and function is UNKNOWN:  # a method
        owners = _holders(callee.operands[0], frame)
        if callee.name in ("get", "setdefault") and arguments and all(type(each.value) is dict for each in owners):
            key, defaults = value_of(arguments[0], frame), (targets(each, frame) for each in arguments[1:])
            return [each for found in (*(_items(owner, key) for owner in owners), *defaults) for each in found]
        if all(watched.is_tensor(owner.value) for owner in owners):
            is_a_copy = callee.name == "clone" or callee.name.startswith("new_")
            return [Target(None, is_exact=False)] if is_a_copy else [owner._replace(is_exact=False) for owner in owners]
    elif type(function) is BuiltinFunctionType or issubclass(type(function), type):
        owners = []
    elif type(function) is FunctionType or function is UNKNOWN:  # it may give out a global
        return [_ANYWHERE]
    else:
        owners = targets(callee, frame)
    given = (each for argument in arguments if not argument.is_fresh for each in targets(argument, frame))
    return [each._replace(is_exact=False) for each in (*owners, *given)]


def _attribute(owner: Target, name: str) -> Target:
    holder = owner.value
    if not owner.is_exact:
        return owner
    if watched.is_tensor(holder) and name not in own_attributes(holder):
        if name in _DESCRIPTIONS:
            return Target(watched.describe(holder, name))
        return owner._replace(is_exact=False)
    value = attribute_of(holder, name)
    trail = (*owner.trail, (holder, name))
    return Target(holder, trail, False) if value is UNKNOWN else Target(value, trail)


def _items(owner: Target, key: Any) -> Iterator[Target]:
    holder, kind = owner.value, type(owner.value)
    if not owner.is_exact or watched.is_tensor(holder) or is_array(holder):  # an item of those has the same memory
        yield owner._replace(is_exact=False)
        return
    items: Any = holder
    if watched.is_list_of_layers(holder):
        items = own_attributes(holder)[watched.CHILDREN]
        items = list(items.values()) if type(key) is int else items
    elif type(attribute_of(kind, "__getitem__")) is FunctionType:
        items = None
    if (value := item_of(items, key)) is UNKNOWN and kind is dict and is_plain_key(key):
        return
    trail = (*owner.trail, (holder, ""))
    if key is UNKNOWN and kind in (list, tuple, dict) and len(holder) <= _FEW_ITEMS:
        yield from (Target(each, trail) for each in list(holder.values() if kind is dict else holder))
        yield Target(None, is_exact=False)  # which one it is cannot be told
        return
    yield Target(holder, trail, False) if value is UNKNOWN else Target(value, trail)


def item_of(container: Any, key: Any) -> Any:
    """Return what a dict or a sequence holds under `key`, or UNKNOWN."""
    kind = type(container)
    if issubclass(kind, dict):
        return dict.get(container, key, UNKNOWN) if is_plain_key(key) else UNKNOWN
    for base in (list, tuple, deque) if type(key) is int else ():
        if issubclass(kind, base):
            with suppress(IndexError):
                return base.__getitem__(container, key)
    return UNKNOWN


def is_plain_key(key: object) -> bool:
    return type(key) in (str, int, bool, float, bytes) or (type(key) is tuple and all(map(is_plain_key, key)))


def is_array(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def own_attributes(owner: object) -> Any:
    """`vars`, which runs none of the owner's code and is empty where there are none."""
    kind = type(owner)
    if issubclass(kind, type):
        return type.__dict__["__dict__"].__get__(owner)
    if kind.__dictoffset__:
        for base in kind.__mro__:  # a proxy's own `__dict__` may be a property
            slot: Any = base.__dict__.get("__dict__")
            if type(slot) in (GetSetDescriptorType, MemberDescriptorType):
                return slot.__get__(owner)
    return _NO_ATTRIBUTES


def class_attribute(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if (value := base.__dict__.get(name, UNKNOWN)) is not UNKNOWN:
            return value
    return UNKNOWN


def attribute_of(owner: Any, name: str) -> Any:
    """`getattr`, but UNKNOWN where it would take code to tell."""
    state, kind = own_attributes(owner), type(owner)
    if name in ("__dict__", "__class__"):
        return state if name == "__dict__" else kind
    if issubclass(kind, type):
        value = class_attribute(owner, name)
        return value if type(value) is FunctionType or not hasattr(type(value), "__get__") else UNKNOWN
    if (value := state.get(name, UNKNOWN)) is not UNKNOWN:
        return value
    if (value := class_attribute(kind, name)) is not UNKNOWN:
        if type(value) is MemberDescriptorType:
            return slot_value(owner, value)
        return UNKNOWN if hasattr(type(value), "__get__") else value
    if issubclass(kind, ModuleType) and (wrapped := state.get("m")):  # as torch.backends wraps its modules
        return own_attributes(wrapped).get(name, UNKNOWN)
    return next(
        (found for table in watched.tables_in(state) if (found := table.get(name, UNKNOWN)) is not UNKNOWN), UNKNOWN
    )


def slot_value(owner: object, slot: MemberDescriptorType) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return UNKNOWN


def can_read_variables(code: CodeType, offset: int) -> bool:
    """Before Python 3.13, reading a frame's variables changes the dict that `locals()` gave out."""
    if sys.version_info >= (3, 13) or "locals" not in code.co_names:
        return True
    return not any(offset in span for span in _while_locals_are_out(code))


@lru_cache(maxsize=256)
def _while_locals_are_out(code: CodeType) -> list[range]:
    """Return the offsets at which the function may still be using that dict."""
    calls = {
        site.offset for site in read(code).sites if site.action is Action.CALL and site.target.last_name == "locals"
    }
    steps, spans = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"], []
    for position, step in enumerate(steps):
        if step.offset in calls:
            first, second, *_ = following = [*steps[position + 1 : position + 10], step]
            if first.opname in ("LOAD_ATTR", "GET_ITER"):  # until the end of the loop over it, if there is one
                spans += [range(step.offset, each.argval) for each in following if each.opname == "FOR_ITER"][:1]
            elif first.opname != "CONTAINS_OP" and second.opname != "BINARY_SUBSCR":
                spans.append(range(step.offset, len(code.co_code)))
    return spans
