"""Which instructions the detector looks at, and the one object that each operand stands for."""

from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from ftsafe._code.bytecode import read
from ftsafe._code.expressions import ANYTHING, Action, Expression, Form, constant
from ftsafe._code.resolver import UNKNOWN, targets, value_of
from ftsafe._torch import watched


class Site(NamedTuple):
    offset: int
    action: Literal["load", "store", "store global", "store item", "in place", "append", "clear"]
    owner: Expression
    name: Expression = ANYTHING
    value: Expression = ANYTHING

    @property
    def variable(self) -> Expression | None:
        """The variable from which attributes and items lead to the owner."""
        start = self.owner
        while start.form in (Form.ATTRIBUTE, Form.ITEM):
            start = start.operands[0]
        return start if start.form in (Form.LOCAL, Form.GLOBAL) else None


def sites_in(code: CodeType) -> Iterator[Site]:
    for site in read(code).sites:
        offset, action, target = site.offset, site.action, site.target
        if action is Action.LOAD and target.form is Form.ATTRIBUTE:
            yield Site(offset, "load", target.operands[0], constant(target.name))
        elif action in (Action.STORE_ATTRIBUTE, Action.STORE_GLOBAL) and not site.is_deletion:
            yield Site(
                offset, "store" if action is Action.STORE_ATTRIBUTE else "store global", target, site.key, site.value
            )
        elif action is Action.STORE_ITEM and not site.is_deletion:
            yield Site(offset, "store item", target, site.key, site.value)
        elif action is Action.OPERATE:
            yield Site(offset, "in place", target)
        elif action is Action.CALL and target.form is Form.ATTRIBUTE and target.name in ("append", "extend", "clear"):
            yield Site(offset, "clear" if target.name == "clear" else "append", target.operands[0])
        elif action is Action.CALL and target.last_name == "setattr" and len(site.arguments) == 3:
            yield Site(offset, "store", *site.arguments)


def calls_that_may_name(keyword: str, code: CodeType) -> set[int]:
    """Return the offsets of the calls that are given `keyword=`, or a `**` that may hold it."""
    return {site.offset for site in read(code).sites if keyword in site.keywords or "**" in site.keywords}


def memory_behind(frame: FrameType, expression: Expression) -> Any:
    """Return the tensor that an expression gives, or gives a view of. Failing that, return its value, or UNKNOWN."""
    found = targets(expression, frame)
    if len(found) == 1 and watched.is_tensor(found[0].value) and expression.last_name not in ("grad", ""):
        return found[0].value
    return value_of(expression, frame) if found else UNKNOWN
