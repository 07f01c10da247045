"""The instructions of a function that may write to an object, and how to find that object when one is about to run.

`sys.monitoring` does not show the operand stack. So each site has its operands as expressions over the frame's
variables, which `targets` evaluates without running any code of the program's.
"""

import dis
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from torch.nn import ModuleList, Sequential

from ftsafe._models.operands import NO_EFFECT, VARIABLE_MOVES, Operands, moves
from ftsafe._models.state import ABSENT, attribute_of, is_ownable, own_attributes
from ftsafe._torch import names

Expression = tuple[Any, ...] | None
"""("variable", name), ("constant", value), ("attribute", owner, name), ("item", owner, key), ("either", *choices),
("call", callee, *arguments), ("operand", callee, first argument) or ("text", *parts). None is a computed value."""
Variables = Callable[[str], Any]

_ACCUMULATING = {"append", "appendleft", "extend", "extendleft", "insert", "add_", "sub_", "mul_", "lerp_", "addcmul_"}
_SPECIAL = {"__setitem__", "__delitem__", "__delattr__", "__next__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_WRITING_METHODS = (
    {*_ACCUMULATING, *_SPECIAL, "pop", "popleft", "popitem", "remove", "clear", "add", "discard", "update", "rotate"}
    | {"setdefault", "move_to_end", "sort", "reverse", "subtract", "fill", "put", "resize", "send", "seed", "setstate"}
    | {"difference_update", "intersection_update", "symmetric_difference_update", "manual_seed", "set_state"}
    | {"add_module"}
)
_WRITING_FUNCTIONS = (
    {*_SPECIAL, "delattr", "next", "setitem", "delitem", "iadd", "isub", "imul", "itruediv", "shuffle", "copyto"}
    | {"heappush", "heappop", "heapify", "heapreplace", "heappushpop", "insort", "insort_left", "insort_right"}
    | {"putmask", "fill_diagonal"}
)
_VIEWS = {"getattr", "vars", "get", "setdefault", "view", "view_as", "narrow", "select", "reshape", "flatten", "t"}
_VIEWS |= {"detach", "squeeze", "unsqueeze", "transpose", "permute", "diagonal", "numpy", "ravel"}
_LISTINGS = {"zip", "enumerate", "reversed", "iter", "list", "tuple", "sorted", "values", "items", "modules"}
_LISTINGS |= {"children", "named_modules", "named_children", "parameters", "buffers"}
_NO_EFFECT = {*NO_EFFECT, "MAKE_CELL", "COPY_FREE_VARS", "TO_BOOL"}
_MOST_ITEMS = 256


class How(Enum):
    ASSIGNS = auto()
    """`owner.name = value` or `setattr`, which go through the owner's `__setattr__`."""
    STORES = auto()
    OPERATES = auto()
    """An augmented assignment, which changes its target only if that is mutable."""
    CALLS = auto()
    """A method or function that is named like one that changes its operand."""


@dataclass(eq=False)
class Site:
    how: How
    target: Expression
    name: Expression = None
    """The attribute or key that is stored."""
    value: Expression = None
    method: str = ""
    label: str = ""
    """What the code calls the thing that is changed."""
    may_alias: bool = False
    """Whether some path through the function gets the target from its first argument."""
    is_update: bool = False
    """Whether the new value seems to be made from the old."""
    is_early: bool = False
    """It loads an attribute that is sure to be stored next. Stopping only at the store could lose an update."""
    has_hit: bool = False
    misses: int = 0


def sites_in(code: CodeType) -> dict[int, Site]:
    """Return the sites by offset."""
    return _Pass(code).run()


def root_of(expression: Expression) -> str:
    """Return the variable that a chain of attributes and items starts from."""
    while expression and expression[0] in ("attribute", "item", "operand"):
        expression = expression[1]
    return expression[1] if expression and expression[0] == "variable" else ""


class _Pass(Operands[Expression]):
    def __init__(self, code: CodeType) -> None:
        super().__init__()
        self._code = code
        self._at_jumps: dict[int, list[Expression]] = {}
        self._aliases = {"self", *code.co_varnames[: min(code.co_argcount, 1)]}
        self._keywords: tuple[str, ...] = ()
        self._sites: dict[int, Site] = {}
        self._loads_on_this_path: dict[tuple[Expression, str], dis.Instruction] = {}
        """Since the last branch."""
        self._loading: list[str] = []
        self._used: set[str] = set()
        """The attributes that earlier statements loaded for more than a test."""

    def run(self) -> dict[int, Site]:
        steps = [
            step for step in dis.get_instructions(self._code) if step.opname not in _NO_EFFECT or step.is_jump_target
        ]
        falls_through = True
        for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True):
            if (jumped := self._at_jumps.pop(step.offset, None)) is not None:
                self._stack = _merged(self._stack, jumped) if falls_through else jumped
            if step.opcode in dis.hasjrel or step.is_jump_target:
                self._loads_on_this_path.clear()
            if step.opcode in dis.hasjrel and step.argval > step.offset:
                stack = self._after_jump(step)
                self._at_jumps[step.argval] = _merged(self._at_jumps.get(step.argval, stack), stack)
            if step.opname not in _NO_EFFECT:
                self._follow(step, following)
            if step.opname.startswith(("POP_JUMP", "POP_TOP", "STORE_")):
                self._used.update(() if "JUMP" in step.opname else self._loading)
                self._loading.clear()
            falls_through = not step.opname.startswith(("JUMP_FORWARD", "JUMP_BACK", "RETURN_", "RAISE", "RERAISE"))
        return self._sites

    def _follow(self, step: dis.Instruction, following: dis.Instruction) -> None:
        name, value, stack = step.opname, step.argval, self._stack
        effect = dis.stack_effect(step.opcode, step.arg, jump=False)
        if name.startswith(VARIABLE_MOVES):
            for verb, variable in moves(step):
                if verb == "LOAD":
                    stack.append(("variable", variable))
                elif self._is_alias(self._pop(1)[0]):
                    self._aliases.add(variable)
                elif not self._at_jumps:  # on every path
                    self._aliases.discard(variable)
        elif name == "LOAD_GLOBAL":
            stack += [("variable", value), None][:effect]
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"):
            stack.append(None if isinstance(value, CodeType) else ("constant", value))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [("attribute", owner := self._pop(1)[0], value), None][: effect + 1]
            if owner and owner[0] == "variable":
                self._loads_on_this_path.setdefault((owner, value), step)
            self._loading.append(value)
        elif name == "LOAD_SUPER_ATTR":
            stack += [("attribute", self._pop(3)[2], value), None][: effect + 3]
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            *stored, owner = self._pop(-effect)
            how = How.ASSIGNS if stored else How.STORES
            self._add(step, Site(how, owner, ("constant", value), next(iter(stored), None)))
            if owner and owner[0] == "variable" and (load := self._loads_on_this_path.get((owner, value))):
                self._add(load, Site(How.STORES, owner, ("constant", value), is_update=True, is_early=True))
        elif name == "STORE_SUBSCR":
            item, owner, key = self._pop(3)
            self._add(step, Site(How.STORES, owner, key, item))
        elif name in ("DELETE_SUBSCR", "STORE_SLICE"):
            self._add(step, Site(How.STORES, self._pop(-effect)[name == "STORE_SLICE"]))
        elif name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name == "BINARY_OP" and step.argrepr == "[]"):
            owner, key, *rest = self._pop(1 - effect)
            stack.append(("item", owner, ("constant", slice(None)) if rest else key))
        elif name == "BINARY_OP" and step.argrepr.endswith("="):
            self._add(step, Site(How.OPERATES, left := self._pop(2)[0], is_update=True))
            stack.append(left)
        elif name == "KW_NAMES":
            self._keywords = self._code.co_consts[step.arg or 0]
        elif name in ("CALL", "CALL_KW"):
            if name == "CALL_KW":
                self._keywords = (self._pop(1)[0] or (None, ()))[1]
            first, second, *arguments = self._pop(value + 2)
            stack.append(self._call(step, first or second, arguments))
        elif name == "CALL_FUNCTION_EX":
            first, second, *_ = self._pop(1 - effect)
            stack.append(self._call(step, first or second, []))
        elif name == "BUILD_STRING":  # for `getattr(self, f"{prefix}table")`
            stack.append(("text", *self._pop(value)))
        elif name == "FORMAT_SIMPLE" or (name == "FORMAT_VALUE" and not step.arg):
            pass
        elif name == "FOR_ITER":
            stack += [(items := self._pop(1)[0]), ("item", items, None)]
        elif name == "UNPACK_SEQUENCE":
            stack += [("item", self._pop(1)[0], None)] * value
        elif name in ("BUILD_TUPLE", "BUILD_LIST") and following.opname in ("GET_ITER", "KW_NAMES", "LOAD_CONST"):
            stack.append(("either", *self._pop(value)))  # to loop over, or to give as `out=`
        else:
            self._follow_any(step)
            # `owner.name += 1` and `owner[key] += 1` must stop before they read.
            if (name, value, following.opname) == ("COPY", 1, "LOAD_ATTR"):
                self._add(step, Site(How.STORES, stack[-1], ("constant", following.argval), is_update=True))
            elif (name, value, following.opname, following.arg) == ("COPY", 2, "COPY", 2):
                self._add(step, Site(How.STORES, stack[-1], stack[-2], is_update=True))

    def _call(self, step: dis.Instruction, callee: Expression, arguments: list[Expression]) -> Expression:
        keywords, self._keywords = dict(zip(self._keywords[::-1], arguments[::-1], strict=False)), ()
        name = _name_of(callee)
        first, second, third = [*arguments, None, None, None][:3]
        if "out" in keywords:
            self._add(step, Site(How.STORES, keywords["out"]))
        elif keywords.get("inplace") == ("constant", True) and len(arguments) > len(keywords):
            self._add(step, Site(How.STORES, first))
        elif name == "setattr":
            self._add(step, Site(How.ASSIGNS, first, second, third))
        elif name == "__setattr__" and callee:
            owner, key, value = [None, None, callee[1] if callee[0] == "attribute" else None, *arguments][-3:]
            self._add(step, Site(How.STORES, owner, key, value))
        elif name in _WRITING_METHODS or _is_writing_function(name):
            key = first if name in ("add", "discard", "setdefault", "pop") else None
            self._add(step, Site(How.CALLS, ("operand", callee, first), key, first, name))
        return ("call", callee, *arguments)

    def _add(self, step: dis.Instruction, site: Site) -> None:
        site.may_alias = self._is_alias(site.target)
        site.label = _last_attribute(site.target) or root_of(site.target)
        if (site.how is How.ASSIGNS or site.is_early) and site.name and site.name[0] == "constant":
            site.label = str(site.name[1])
        elif site.how is How.CALLS and site.label in self._code.co_varnames[:1]:
            site.label = ""  # a method of its own, such as `self.update()`
        if site.how is How.ASSIGNS:
            site.is_update = site.name is not None and site.name[1] in (*self._used, *self._loading)
        elif (name := _last_attribute(site.target)) in self._used or self._loading.count(name) > 1:
            site.is_update = True
        site.is_update |= site.method in _ACCUMULATING
        self._sites[step.offset] = site

    def _is_alias(self, expression: Expression) -> bool:
        match expression:
            case ("variable", name):
                return name in self._aliases
            case ("item", ("call", callee, *arguments), _) if _name_of(callee) in _LISTINGS:
                return any(self._is_alias(("item", source, None)) for source in (callee, *arguments))
            case ("attribute" | "item", owner, _):
                return self._is_alias(owner)
            case ("either", *choices):
                return any(map(self._is_alias, choices))
            case ("operand", callee, first):
                is_function = root_of(callee) not in (*self._code.co_varnames, *self._code.co_freevars, "")
                return self._is_alias(first if is_function else callee)
            case ("call", callee, *arguments) if _name_of(callee) in _VIEWS or _name_of(callee).startswith("get_"):
                return self._is_alias(_source_of(callee, arguments))
        return False


def _merged(first: list[Expression], second: list[Expression]) -> list[Expression]:
    if len(first) != len(second):
        return second
    return [one if one is other else ("either", one, other) for one, other in zip(first, second, strict=True)]


def _name_of(callee: Expression) -> str:
    return callee[-1] if callee and callee[0] in ("variable", "attribute") else ""


def _last_attribute(expression: Expression) -> str:
    if expression and expression[0] == "operand":
        expression = expression[1] and expression[1][0] == "attribute" and expression[1][1]
    return expression[2] if expression and expression[0] == "attribute" else ""


def _source_of(callee: Expression, arguments: list[Expression]) -> Expression:
    return callee[1] if callee and callee[0] == "attribute" else next(iter(arguments), None)


def _is_writing_function(name: str) -> bool:
    return name in _WRITING_FUNCTIONS or (name.endswith("_") and not name.endswith("__") and name != "_")


class Target(NamedTuple):
    value: Any
    trail: tuple[tuple[Any, str], ...] = ()
    """The objects on the way to it, each with the attribute that led on, or "" for an item."""
    is_exact: bool = True
    """If not, the target is something that `value` gave out."""


def targets(expression: Expression, variable: Variables) -> Iterator[Target]:
    """Yield what an expression may stand for."""
    match expression:
        case ("constant", value):
            yield Target(value)
        case ("variable", name):
            if (value := variable(name)) is not ABSENT:
                yield Target(value)
        case ("text", *parts) if all(type(value_of(part, variable)) in (str, int) for part in parts):
            yield Target("".join(str(value_of(part, variable)) for part in parts))
        case ("either", *choices):
            for choice in choices:
                yield from targets(choice, variable)
        case ("attribute", owner, name):
            for found in targets(owner, variable):
                yield from _step(found, name, [attribute_of(found.value, name)])
        case ("item", owner, key):
            for found in targets(owner, variable):
                index = value_of(key, variable)
                if type(index) is not slice or not issubclass(type(found.value), (list, tuple, ModuleList, Sequential)):
                    yield from _step(found, "", _items(found.value, index))  # a slice of those is a copy
        case ("call", ("variable", "getattr"), owner, key, *_) if type(name := value_of(key, variable)) is str:
            yield from targets(("attribute", owner, name), variable)
        case ("call", callee, *arguments) if _name_of(callee) in _VIEWS:
            yield from (found._replace(is_exact=False) for found in targets(_source_of(callee, arguments), variable))
        case ("operand", callee, first):
            owners = list(targets(callee[1], variable)) if callee[0] == "attribute" else None
            if owners is None or any(issubclass(type(found.value), (ModuleType, type)) for found in owners):
                if _is_writing_function(name := _name_of(callee)):
                    yield from (found for found in targets(first, variable) if found.is_exact or name != "next")
            else:
                yield from owners


def value_of(expression: Expression, variable: Variables) -> Any:
    found = list(targets(expression, variable))
    is_known = len(found) == 1 and found[0].is_exact and expression is not None and expression[0] != "either"
    return found[0].value if is_known else ABSENT


def _step(owner: Target, name: str, values: list[Any]) -> Iterator[Target]:
    trail = (*owner.trail, (owner.value, name)) if is_ownable(owner.value) else ()
    for value in values:
        is_known = owner.is_exact and value is not ABSENT
        yield Target(value, trail) if is_known else owner._replace(is_exact=False)


def _items(owner: Any, key: Any) -> list[Any]:
    kind = type(owner)
    if issubclass(kind, (ModuleList, Sequential)) and type(key) is not str:
        kind, owner = list, list(own_attributes(owner)[names.CHILDREN].values())
    if issubclass(kind, dict):
        if type(key) in (str, int):
            return [dict.get(owner, key, ABSENT)]
        return [*(list(dict.values(owner)) if dict.__len__(owner) <= _MOST_ITEMS else ()), ABSENT]
    if kind in (list, tuple):
        return list(owner[key:][:1] if type(key) is int else owner[:_MOST_ITEMS])
    return [ABSENT]
