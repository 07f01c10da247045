"""A function's loads, stores and calls, found by following its operand stack. This is ftsafe's one stack simulator.

Each instruction is followed once, in order. Loops and exception handlers are the two places that later code jumps back
to, so there each variable that the function assigns may hold anything.
"""

import dis
import sys
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType

from ftsafe._code.expressions import (
    ANYTHING,
    NEW,
    Action,
    Expression,
    Form,
    Path,
    Site,
    constant,
    either,
    extended,
    loads_of,
    paths_of,
)
from ftsafe._patching.side_table import SideTable
from ftsafe._process.fork import LeafLock
from ftsafe._process.interrupts import pass_on_interruption

_NULL = Expression(Form.UNKNOWN)
_NO_EFFECT = {
    "NOP",
    "RESUME",
    "EXTENDED_ARG",
    "NOT_TAKEN",
    "PRECALL",
    "MAKE_CELL",
    "COPY_FREE_VARS",
    "SETUP_ANNOTATIONS",
}
_VARIABLE_MOVES = ("LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "STORE_DEREF")
_ONLY_POPS = ("POP_", "STORE_", "DELETE_", "JUMP", "END_FOR", "END_ASYNC_FOR", "SET_ADD", "SET_UPDATE", "MAP_ADD")
_LEAVES = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_COMPUTES = ("BUILD_", "UNARY_", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "TO_BOOL", "FORMAT_", "CONVERT_VALUE")
_MAKERS = {"list", "dict", "set", "tuple", "sorted", "len", "int", "float", "str", "bool", "range"}
_LISTINGS = {"zip", "enumerate", "reversed", "iter", "next", "vars"}
_VIEWS = {"get", "setdefault", "values", "items", "view", "view_as", "narrow", "select", "reshape", "flatten", "detach"}
_VIEWS |= {"squeeze", "unsqueeze", "transpose", "permute", "t", "chunk", "to", "contiguous", "numpy", "ravel"}
_VIEWS |= {f"{named}{kind}" for named in ("", "named_") for kind in ("modules", "children", "parameters", "buffers")}


@dataclass
class Listing:
    sites: list[Site]
    """By offset. None of them is missing unless `is_understood` is false."""
    is_understood: bool = True
    cells: dict[str, frozenset[Path]] = field(default_factory=dict)
    """What the variables that it shares with inner functions may hold."""
    kept: list[Expression] = field(default_factory=list)
    """What it puts into a variable or returns, of that which it reached from an argument."""

    def locks_at(self, offset: int) -> tuple[Expression, ...]:
        """Return the blocks and locks that a frame is inside, when it has made the call at `offset`."""
        position = bisect_right(self.sites, offset, key=lambda site: site.offset)
        return self.sites[position - 1].locks if position else ()


_listings = SideTable(lambda: Listing([]))
_lock = LeafLock()


def read(code: CodeType) -> Listing:
    if (listing := _listings.get(code)) is None:
        with _lock:  # or each thread of a burst would do the same work
            listing = _listings.get(code) or _listings.setdefault(code, _read(code))
    return listing


def _read(code: CodeType) -> Listing:
    try:
        return _Pass(code).run()
    except (LookupError, ValueError, TypeError) as error:  # bytecode of a shape that is not known here
        pass_on_interruption(error)
        return Listing([], is_understood=False)


@dataclass
class _State:
    stack: list[Expression]
    variables: dict[str, Expression]
    acquired: tuple[Expression, ...]

    def joined(self, other: "_State") -> "_State":
        stack = [either(*pair) for pair in zip(self.stack, other.stack, strict=True)]
        variables = self.variables | other.variables
        for name, value in self.variables.items():
            variables[name] = either(value, variables[name])
        return _State(stack, variables, tuple(each for each in self.acquired if each in other.acquired))


class _Pass:
    def __init__(self, code: CodeType) -> None:
        self._code, bytecode = code, dis.Bytecode(code)
        self._steps = list(bytecode)
        self._handlers = {each.start: each for each in bytecode.exception_entries}  # type: ignore[attr-defined]
        self._stored = {step.argval for step in self._steps if step.opname == "STORE_ATTR"}
        self._sites: dict[int, Site] = {}
        self._cells: dict[str, frozenset[Path]] = {}
        self._kept: list[Expression] = []
        self._keywords: tuple[str, ...] = ()
        self._waiting: dict[int, _State] = {}
        self._starts: list[int] = []
        self._block = 0
        """Where the present run of instructions without a branch began."""
        self._repeated: list[Expression] = []
        """Loads of a variable that only a loop or a handler keeps from being known as fresh."""
        count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
        names = (*code.co_varnames[:count], *code.co_freevars)
        variables = {name: Expression(Form.UNKNOWN, paths=frozenset([(name,)])) for name in names}
        if code.co_flags & CO_VARKEYWORDS:
            variables[code.co_varnames[count]] = NEW
        if code.co_name in ("__init__", "__post_init__") and code.co_argcount:
            variables[names[0]].is_fresh = True
        self._stale = {name for name, value in variables.items() if not value.is_fresh}
        """The variables that hold, somewhere in the function, an object that is not fresh."""
        self._shared = set(_assigned_inside(code))
        self._stale |= self._shared
        self._assigned = {name for step in self._steps for verb, name in _moves(step) if verb == "STORE"}
        self._state = _State([], variables, ())

    def run(self) -> Listing:
        steps, seen = self._steps, set()
        positions = {step.offset: position for position, step in enumerate(steps)}
        loops = {step.argval for step in steps if step.opcode in dis.hasjrel and step.argval <= step.offset}
        self._go_to(0, self._state)
        while self._starts:
            self._block = start = heappop(self._starts)
            self._state = self._waiting.pop(start)
            for position in range(positions[start], len(steps)):
                step = steps[position]
                if step.offset in seen:
                    break
                if step.offset != start and (step.is_jump_target or step.offset in self._waiting):
                    self._go_to(step.offset, self._state)
                    break
                seen.add(step.offset)
                if step.offset in loops:
                    self._state = self._at_any_time(self._state.stack)
                if (handler := self._handlers.get(step.offset)) and handler.target not in seen:
                    stack = [*self._state.stack, *[ANYTHING] * handler.depth][: handler.depth]
                    self._go_to(handler.target, self._at_any_time([*stack, *[ANYTHING] * (1 + handler.lasti)]))
                if step.opcode in dis.hasjrel and step.argval not in seen:
                    depth = len(self._state.stack) + dis.stack_effect(step.opcode, step.arg, jump=True)
                    stack = [*self._state.stack, ANYTHING, ANYTHING][:depth]
                    self._go_to(step.argval, _State(stack, self._state.variables.copy(), self._state.acquired))
                    self._block = step.offset
                if step.opname.startswith(_LEAVES):
                    self._kept += [
                        each for each in self._state.stack[-1:] if each.paths and step.opname == "RETURN_VALUE"
                    ]
                    break
                if step.opname not in _NO_EFFECT:
                    self._follow(step, steps[position + 1].offset if position + 1 < len(steps) else -1)
        for load in self._repeated:
            load.is_fresh = load.name not in self._stale
        return Listing(sorted(self._sites.values(), key=lambda site: site.offset), True, self._cells, self._kept)

    def _go_to(self, offset: int, state: _State) -> None:
        if (other := self._waiting.get(offset)) is None:
            heappush(self._starts, offset)
        self._waiting[offset] = state if other is None else other.joined(state)

    def _at_any_time(self, stack: list[Expression]) -> _State:
        variables = self._state.variables.copy()
        for name in self._assigned:
            if (value := variables.get(name, ANYTHING)).form is not Form.UNKNOWN or value.is_fresh:
                variables[name] = Expression(Form.UNKNOWN, paths=value.paths, loads=value.loads)
        stack = [NEW if each.form is Form.DISPLAY and each.name is not tuple else each for each in stack]
        return _State(stack, variables, self._state.acquired)

    def _pop(self, count: int) -> list[Expression]:
        stack = self._state.stack  # a generator begins by popping what no instruction has pushed
        return [stack.pop() if stack else ANYTHING for _ in range(count)][::-1]

    def _add(self, action: Action, step: dis.Instruction, target: Expression) -> Site:
        exits = (
            each.operands[0] for each in self._state.stack if each.form is Form.ATTRIBUTE and each.name == "__exit__"
        )
        locks = (*self._state.acquired, *exits)
        site = self._sites[step.offset] = Site(action, step.offset, target, locks)
        return site

    def _follow(self, step: dis.Instruction, next_offset: int) -> None:
        name, value, stack = step.opname, step.argval, self._state.stack
        effect = dis.stack_effect(step.opcode, step.arg, jump=False)
        if name.startswith(_VARIABLE_MOVES):
            for verb, variable in _moves(step):
                self._load_variable(step, variable) if verb == "LOAD" else self._store_variable(variable)
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            pushed = [self._add(Action.LOAD, step, Expression(Form.GLOBAL, value)).target, _NULL][:effect]
            stack += pushed if sys.version_info >= (3, 13) else pushed[::-1]
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"):
            stack.append(
                Expression(Form.COMPUTED, value.co_name, is_fresh=True)
                if isinstance(value, CodeType)
                else constant(value)
            )
        elif name == "PUSH_NULL":
            stack.append(_NULL)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [self._load_attribute(step, self._pop(1)[0], value), _NULL][: effect + 1]
        elif name == "LOAD_SUPER_ATTR":
            function, _, owner = self._pop(3)
            owner = Expression(Form.CALL, None, (function, owner), is_fresh=owner.is_fresh, paths=owner.paths)
            stack += [self._load_attribute(step, owner, value), _NULL][: effect + 3]
        elif name == "LOAD_SPECIAL":
            stack += [Expression(Form.ATTRIBUTE, step.argrepr, tuple(self._pop(1))), _NULL]
        elif name == "BEFORE_WITH":
            block = self._add(Action.ENTER, step, self._pop(1)[0]).target
            stack += [Expression(Form.ATTRIBUTE, "__exit__", (block,)), ANYTHING]
        elif name == "WITH_EXCEPT_START":
            self._add(Action.UNWIND, step, next((each for each in stack[::-1] if each.name == "__exit__"), ANYTHING))
            stack.append(ANYTHING)
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            *stored, owner = self._pop(-effect)
            self._store(self._add(Action.STORE_ATTRIBUTE, step, owner), constant(value), stored, next_offset)
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            *stored, owner, key = self._pop(-effect)
            self._store(self._add(Action.STORE_ITEM, step, owner), key, stored, next_offset)
        elif name == "STORE_SLICE":
            self._add(Action.STORE_ITEM, step, self._pop(4)[1])
        elif name == "STORE_GLOBAL":
            self._store(self._add(Action.STORE_GLOBAL, step, ANYTHING), constant(value), self._pop(1), next_offset)
        elif name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name == "BINARY_OP" and step.argrepr == "[]"):
            owner, key, *rest = self._pop(1 - effect)
            operands = owner, constant(slice(None)) if rest else key
            stack.append(Expression(Form.ITEM, None, operands, step.offset, paths=owner.paths, loads=owner.loads))
        elif name == "BINARY_OP":
            left, right = self._pop(2)
            stack.append(
                result := Expression(Form.COMPUTED, step.argrepr, (left,), -1, True, loads=loads_of(left, right))
            )
            if step.argrepr.endswith("="):
                self._add(Action.OPERATE, step, left).is_update = True
                result.is_fresh, result.paths = left.is_fresh, left.paths
        elif name == "KW_NAMES":
            self._keywords = self._code.co_consts[step.arg or 0]
        elif name in ("CALL", "CALL_KW"):
            names, self._keywords = self._pop(1)[0].name if name == "CALL_KW" else self._keywords, ()
            callee, *arguments = [each for each in self._pop(value + 2) if each is not _NULL]
            count = len(arguments) - len(names)
            self._call(step, callee, arguments[:count], dict(zip(names, arguments[count:], strict=True)))
        elif name == "CALL_FUNCTION_EX":
            callee, packed, *named = [each for each in self._pop(1 - effect) if each is not _NULL]
            self._call(step, callee, _unpacked(packed), _keywords_in(named[0]) if named else {})
        else:
            self._follow_data(step, effect)

    def _follow_data(self, step: dis.Instruction, effect: int) -> None:
        """Follow an instruction that makes no site."""
        name, value, stack = step.opname, step.argval, self._state.stack
        if name in ("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_STRING", "BUILD_CONST_KEY_MAP"):
            parts = self._pop(1 - effect)
            if name == "BUILD_CONST_KEY_MAP":
                parts = [
                    each for key, part in zip(parts[-1].name, parts, strict=False) for each in (constant(key), part)
                ]
            form = Form.TEXT if name == "BUILD_STRING" else Form.DISPLAY
            kind = {"BUILD_TUPLE": tuple, "BUILD_LIST": list}.get(name, dict)
            stack.append(Expression(form, kind, tuple(parts), is_fresh=True, loads=loads_of(*parts)))
        elif name in ("LIST_EXTEND", "LIST_APPEND", "DICT_MERGE", "DICT_UPDATE"):
            [part] = self._pop(1)
            if (display := stack[-value]).form is Form.DISPLAY:
                starred = Expression(Form.STARRED, None, (part,))
                more = {"LIST_APPEND": [part], "LIST_EXTEND": [starred]}.get(name, [constant("**"), part])
                stack[-value] = replace(display, operands=(*display.operands, *more))
        elif name == "LIST_TO_TUPLE" or step.argrepr == "INTRINSIC_LIST_TO_TUPLE":
            stack[-1] = replace(stack[-1], name=tuple)
        elif name == "FORMAT_SIMPLE" or (name == "FORMAT_VALUE" and not step.arg):
            pass  # it is used only in BUILD_STRING, or as the text that it is
        elif name == "GET_ITER":  # from Python 3.15 a loop keeps two entries
            stack += self._pop(1) * (1 + effect)
        elif name in ("FOR_ITER", "UNPACK_SEQUENCE"):
            items = stack[-1] if name == "FOR_ITER" else self._pop(1)[0]
            paths = paths_of(items, *(items.operands if items.form is Form.DISPLAY else ()))
            stack += [Expression(Form.UNKNOWN, paths=paths, loads=items.loads)] * (1 if name == "FOR_ITER" else value)
        elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            stack += self._pop(1 - effect)[-1:]
        elif name == "COPY":
            stack.append(stack[-value])
        elif name == "SWAP":
            stack[-1], stack[-value] = stack[-value], stack[-1]
        elif name.startswith(_ONLY_POPS):
            self._pop(-effect)
            if name == "MAP_ADD":
                stack[-value] = NEW
        elif name.startswith(_COMPUTES):
            self._pop(1 - effect)
            stack.append(NEW)
        else:  # most take the top off, which is safe to assume of all but those that only push
            self._pop(
                taken := 0
                if name.startswith(("LOAD_", "RETURN_", "IMPORT_FROM")) and effect > 0
                else max(1, 1 - effect)
            )
            stack += [ANYTHING] * (effect + taken)

    def _load_variable(self, step: dis.Instruction, name: str) -> None:
        origin = self._state.variables.get(name, ANYTHING)
        is_fresh = origin.is_fresh and name not in self._shared
        load = Expression(Form.LOCAL, name, (origin,), step.offset, is_fresh, origin.paths, origin.loads)
        self._state.stack.append(load)
        if name in self._code.co_freevars:
            self._add(Action.LOAD, step, load)
        if not is_fresh:
            self._repeated.append(load)

    def _store_variable(self, name: str) -> None:
        [value] = self._pop(1)
        self._state.variables[name] = value
        self._kept += [value] if value.paths else ()
        if name in self._code.co_cellvars:
            self._cells[name] = value.paths | self._cells.get(name, frozenset())
        source = value.operands[0] if value.form is Form.COMPUTED and value.operands else value
        if not value.is_fresh and not (source.form is Form.LOCAL and source.name == name):  # as in `total += 1`
            self._stale.add(name)

    def _load_attribute(self, step: dis.Instruction, owner: Expression, name: str) -> Expression:
        load = Expression(Form.ATTRIBUTE, name, (owner,), step.offset, False, extended(owner.paths, name), owner.loads)
        if name in self._stored:
            load.loads |= {load}
        return self._add(Action.LOAD, step, load).target

    def _store(self, site: Site, key: Expression, stored: list[Expression], next_offset: int) -> None:
        site.key, site.value = key, (value := stored[0] if stored else ANYTHING)
        site.is_deletion = not stored
        olds = [each for each in value.loads if each.name == key.text and _are_alike(each.operands[0], site.target)]
        site.is_update = bool(olds) and site.action is Action.STORE_ATTRIBUTE
        while value.form is Form.LOCAL:
            value = value.operands[0]
        if value.form is not Form.COMPUTED or not value.operands:
            return
        left = value.operands[0]
        is_augmented = (
            value is site.value and left.form in (Form.ATTRIBUTE, Form.ITEM) and left.operands[0] is site.target
        )
        firsts = [left] if is_augmented else [each for each in olds if each.offset > self._block and site.is_update]
        if firsts:
            offset = min(each.offset for each in firsts)
            site.is_update = True
            self._sites[offset] = replace(site, action=Action.LOAD, offset=offset, target=firsts[0], update=site)
            if firsts == [left] and value is site.value and value.name in ("+", "+=", "-", "-="):
                site.next_offset = next_offset
                if left.form is Form.ITEM and (load := self._sites.get(site.target.offset)):
                    load.next_offset = next_offset  # the table is read only to be added to

    def _call(
        self, step: dis.Instruction, callee: Expression, arguments: list[Expression], keywords: dict[str, Expression]
    ) -> None:
        site = self._add(Action.CALL, step, callee)
        site.arguments, site.keywords = tuple(arguments), keywords
        name, operands = callee.last_name, (callee, *arguments, *keywords.values())
        result = Expression(Form.CALL, None, operands, loads=loads_of(*operands))
        if callee.form is Form.COMPUTED:
            result.is_fresh = callee.name in ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")
        elif callee.form is Form.GLOBAL:
            result.is_fresh = name in _MAKERS
            if name == "getattr" and len(arguments) > 1:
                result.paths = extended(arguments[0].paths, arguments[1].text or "*")
            elif name == "type" and arguments:
                result.paths = extended(arguments[0].paths, "__class__")
            elif name == "super" and not arguments and self._code.co_argcount:
                result.operands = callee, self._first_argument()
                result.is_fresh, result.paths = result.operands[1].is_fresh, result.operands[1].paths
            elif name in _LISTINGS or name == "super":
                result.paths = paths_of(*arguments)
        elif callee.form is Form.ATTRIBUTE:
            owner = callee.operands[0]
            if name in _VIEWS:
                result.paths = frozenset(path if len(path) > 1 else (*path, "*") for path in owner.paths)
            elif name in ("acquire", "release") and owner.last_name:
                others = tuple(each for each in self._state.acquired if each.last_name != owner.last_name)
                self._state.acquired = (*others, owner) if name == "acquire" else others
        self._state.stack.append(result)

    def _first_argument(self) -> Expression:
        origin = self._state.variables[name := self._code.co_varnames[0]]
        return Expression(Form.LOCAL, name, (origin,), is_fresh=origin.is_fresh, paths=origin.paths)


def _moves(step: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Yield "LOAD" or "STORE" with each variable. One instruction may move two, as STORE_FAST_LOAD_FAST does."""
    if step.opname.startswith(_VARIABLE_MOVES):
        verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
        yield from zip(verbs, step.argval if isinstance(step.argval, tuple) else [step.argval], strict=True)


def _assigned_inside(code: CodeType) -> Iterator[str]:
    """Yield the variables that another function may assign while this one runs."""
    yield from code.co_freevars
    for inner in code.co_consts if code.co_cellvars else ():
        if isinstance(inner, CodeType) and dis.opmap["STORE_DEREF"] in inner.co_code[::2]:
            yield from inner.co_freevars


def _are_alike(first: Expression, second: Expression) -> bool:
    if first.form is not second.form or first.form not in (Form.LOCAL, Form.GLOBAL, Form.ATTRIBUTE):
        return first is second
    return first.name == second.name and (
        first.form is not Form.ATTRIBUTE or _are_alike(*first.operands, *second.operands)
    )


def _unpacked(packed: Expression) -> list[Expression]:
    return list(packed.operands) if packed.form is Form.DISPLAY else [Expression(Form.STARRED, None, (packed,))]


def _keywords_in(mapping: Expression) -> dict[str, Expression]:
    if mapping.form is not Form.DISPLAY:
        return {"**": mapping}
    found: dict[str, Expression] = {}
    for key, value in zip(mapping.operands[::2], mapping.operands[1::2], strict=True):
        found[key.text] = either(found.get(key.text, value), value)
    return found
