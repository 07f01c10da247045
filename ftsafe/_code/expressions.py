"""What an instruction's operand was made from, as far as the code shows. `sys.monitoring` does not show the stack."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

Path = tuple[str, ...]
"""A variable, and the attributes that lead on from it. Items are left out, and "*" stands for a computed name."""
_LONGEST_PATH, _MOST_PATHS = 8, 16


class Form(Enum):
    CONSTANT = auto()
    LOCAL = auto()
    GLOBAL = auto()
    ATTRIBUTE = auto()
    ITEM = auto()
    CALL = auto()
    """Its operands are the callee and the arguments."""
    DISPLAY = auto()
    """A tuple, list or dict that is spelt out. Its name is the type, and a dict's keys and values alternate."""
    STARRED = auto()
    TEXT = auto()
    EITHER = auto()
    COMPUTED = auto()
    """A new object, such as a sum or a comprehension."""
    UNKNOWN = auto()


@dataclass(eq=False, slots=True)
class Expression:
    form: Form
    name: Any = None
    """A variable's or attribute's name, a constant's value, or an operator."""
    operands: tuple[Expression, ...] = ()
    offset: int = -1
    is_fresh: bool = False
    """The function itself made the object, so no other call can have it unless the function has stored it."""
    paths: frozenset[Path] = frozenset()
    """The ways by which it may have been reached from the function's arguments."""
    loads: frozenset[Expression] = frozenset()
    """The attributes that it was computed from, among those that the function also stores."""

    @property
    def last_name(self) -> str:
        """What the code calls it: `lock`, for `lock`, `self.lock` and `self.lock[key]`."""
        if self.form is Form.ITEM:
            return self.operands[0].last_name
        return self.name if self.form in (Form.LOCAL, Form.GLOBAL, Form.ATTRIBUTE) else ""

    @property
    def text(self) -> str:
        """Its value, if it is a constant string."""
        return self.name if self.form is Form.CONSTANT and type(self.name) is str else ""


ANYTHING = Expression(Form.UNKNOWN)
NEW = Expression(Form.COMPUTED, is_fresh=True)


def constant(value: object) -> Expression:
    return Expression(Form.CONSTANT, value, is_fresh=True)


def extended(paths: frozenset[Path], name: str) -> frozenset[Path]:
    return frozenset((*path, name) for path in paths if len(path) < _LONGEST_PATH) if paths else paths


def paths_of(*operands: Expression) -> frozenset[Path]:
    paths = frozenset[Path]().union(*(each.paths for each in operands))
    return paths if len(paths) <= _MOST_PATHS else frozenset(sorted(paths, key=len)[:_MOST_PATHS])


def loads_of(*operands: Expression) -> frozenset[Expression]:
    return frozenset[Expression]().union(*(each.loads for each in operands))


def either(first: Expression, second: Expression) -> Expression:
    if first is second:
        return first
    choices = {
        id(each): each for one in (first, second) for each in (one.operands if one.form is Form.EITHER else [one])
    }
    operands, is_fresh = tuple(choices.values()), first.is_fresh and second.is_fresh
    return Expression(Form.EITHER, None, operands, -1, is_fresh, paths_of(first, second), loads_of(first, second))


class Action(Enum):
    LOAD = auto()
    STORE_ATTRIBUTE = auto()
    STORE_ITEM = auto()
    STORE_GLOBAL = auto()
    OPERATE = auto()
    """An augmented assignment's operator, which changes its target if that is mutable."""
    CALL = auto()
    ENTER = auto()
    """The start of a `with` block, before Python 3.14 made that a call."""
    UNWIND = auto()
    """The end of a `with` block by an exception."""


@dataclass(eq=False, slots=True)
class Site:
    action: Action
    offset: int
    target: Expression
    """What is loaded, what is stored on or operated on, or the callee."""
    locks: tuple[Expression, ...]
    """The blocks and locks that the function is inside at that point."""
    key: Expression = ANYTHING
    value: Expression = ANYTHING
    is_deletion: bool = False
    arguments: tuple[Expression, ...] = ()
    keywords: dict[str, Expression] = field(default_factory=dict)
    """A mapping that is unpacked into the call is under "**"."""
    is_open_ended: bool = False
    """For a barrier's own use: the call has been seen, and its next callee may be another."""
    is_update: bool = False
    """The new value is made from the old."""
    update: Site | None = None
    """For the load with which `owner.name += 1` begins: its store. To stop only there could lose an update."""
    next_offset: int = -1
    """For a store that only adds to the old value: the instruction after it."""
