"""What a function does to one of its arguments, read from its bytecode, since source may be missing.

The operand stack is followed in one pass, each slot holding the attribute path by which its value was reached from
the argument, or None. Indexing and iterating keep the path, so `for layer in self.layers: layer.x = 0` stores
`layers.x`. The result of a call has no path.
"""

import dis
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from ftsafe._models.operands import NO_EFFECT, VARIABLE_MOVES, Operands, moves

Path = tuple[str, ...]

_CONTAINER_WRITES = {"append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear"}
_CONTAINER_WRITES |= {"update", "setdefault", "move_to_end"}
_MODULE_WRITES = {"register_forward_hook", "register_forward_pre_hook"}
_NAMED_WRITES = {"register_buffer", "register_parameter", "add_module", "__setattr__"}
_VIEWS = {"values", "items", "modules", "named_modules", "children", "named_children"}
_NO_EFFECT = {*NO_EFFECT, "KW_NAMES", "LIST_TO_TUPLE", "CALL_INTRINSIC_1"}


@dataclass
class Uses:
    stores: set[Path] = field(default_factory=set)
    """Attributes that are assigned, deleted or changed in place. "*" stands for a computed name."""
    in_place: set[Path] = field(default_factory=set)
    """Those of the stores that write into a tensor's memory."""
    loads: set[Path] = field(default_factory=set)
    inherited: set[str] = field(default_factory=set)
    """Names looked up through `super()`."""
    passed_to: set[tuple[str, int]] = field(default_factory=set)
    """Functions, by name, that are given the argument itself, with its position."""


@dataclass(frozen=True)
class _Name:
    """A global or an enclosing function's variable: perhaps a function."""

    text: str


_Slot = Path | _Name | str | list[Any] | None  # a str is a string constant, and a list a display of slots


@lru_cache(maxsize=8192)
def uses(code: CodeType, argument: str) -> Uses:
    found = Uses()
    try:
        _Pass(code, {argument: ()}, found).run()
    except Exception:  # bytecode of a shape that is not known here, which may store anything
        found.stores.add(("*",))
    return found


class _Pass(Operands[_Slot]):
    def __init__(self, code: CodeType, paths: dict[str, Path], found: Uses) -> None:
        super().__init__()
        self._code = code
        self._paths = paths
        self._found = found

    def run(self) -> None:
        at_jumps: dict[int, list[_Slot]] = {}
        for step in dis.get_instructions(self._code):
            self._stack = at_jumps.pop(step.offset, self._stack)
            if step.opcode in dis.hasjrel:
                at_jumps[step.argval] = self._after_jump(step)
            self._follow(step)
        for inner in self._code.co_consts:
            enclosed = inner.co_freevars if isinstance(inner, CodeType) else ()
            if shared := {name: self._paths[name] for name in enclosed if name in self._paths}:
                _Pass(inner, shared, self._found).run()

    def _follow(self, step: dis.Instruction) -> None:
        name, value, stack = step.opname, step.argval, self._stack
        if name in _NO_EFFECT:
            return
        effect = dis.stack_effect(step.opcode, step.arg, jump=False)
        if name.startswith(VARIABLE_MOVES):
            for verb, variable in moves(step):
                if verb == "LOAD":
                    stack.append(self._paths.get(variable, _Name(variable)))
                elif isinstance(top := self._pop(1)[0], tuple):
                    self._paths[variable] = top
                elif self._paths.get(variable):
                    del self._paths[variable]
        elif name == "LOAD_GLOBAL":
            stack += [_Name(value), None][:effect]
        elif name == "LOAD_CONST":
            stack.append(value if isinstance(value, str) else None)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [self._load(self._pop(1)[0], value), None][: effect + 1]
        elif name == "LOAD_SUPER_ATTR":
            self._pop(3)
            stack += [self._load(_Name("super()"), value), None][: effect + 3]
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            self._store(self._pop(-effect)[-1], value)
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
            self._store(self._pop(-effect)[name != "DELETE_SUBSCR"])
        elif name in ("BINARY_SUBSCR", "BINARY_SLICE") or (name == "BINARY_OP" and step.argrepr == "[]"):
            stack.append(self._pop(1 - effect)[0])
        elif name in ("CALL", "CALL_KW"):
            count = step.arg or 0
            first, second, *arguments = self._pop(count + 2 + (name == "CALL_KW"))
            stack.append(self._call(second if first is None else first, arguments[:count]))
        elif name == "CALL_FUNCTION_EX":
            first, second, packed, *_ = self._pop(1 - effect)
            stack.append(self._call(second if first is None else first, packed if isinstance(packed, list) else []))
        elif name in ("BUILD_TUPLE", "BUILD_LIST"):
            stack.append(self._pop(value))
        elif name == "FOR_ITER":
            stack += self._pop(1) * 2
        elif name == "UNPACK_SEQUENCE":
            stack += self._pop(1) * value
        else:
            self._follow_any(step)

    def _load(self, owner: _Slot, name: str) -> _Slot:
        if owner == _Name("super()"):
            self._found.inherited.add(name)
            return (name,)
        if not isinstance(owner, tuple):
            return None
        self._found.loads.add((*owner, name))
        return (*owner, name)

    def _store(self, owner: _Slot, *name: str) -> None:
        if isinstance(owner, tuple):
            self._found.stores.add((*owner, *name) or ("*",))

    def _call(self, callee: _Slot, arguments: list[_Slot]) -> _Slot:
        first, second = [*arguments, None, None][:2]
        if callee in (_Name("setattr"), _Name("delattr")):
            self._store(first, second if isinstance(second, str) else "*")
        elif callee == _Name("getattr"):
            return self._load(first, second if isinstance(second, str) else "*")
        elif callee == _Name("super"):
            return _Name("super()")
        elif callee in (_Name("enumerate"), _Name("reversed")):
            return first
        elif isinstance(callee, _Name):
            self._found.passed_to.update((callee.text, at) for at, slot in enumerate(arguments) if slot == ())
        elif isinstance(callee, tuple) and callee:
            owner, method = callee[:-1], callee[-1]
            if method in _VIEWS:
                return owner or ("*",)
            if method in _NAMED_WRITES:
                self._store(owner, first if isinstance(first, str) else "*")
            elif method in _MODULE_WRITES:
                self._store(owner, "_forward_hooks")
            elif owner and method in _CONTAINER_WRITES:
                self._store(owner)
            elif owner and method.endswith("_") and not method.startswith("_"):
                self._store(owner)
                self._found.in_place.add(owner)
        return None
