"""Which objects an instruction is about to touch.

An event does not show the interpreter's stack. So the bytecode is read once for the expressions on it, as far as they
are variables, attributes and items, and those are looked up in the frame, without running any of the program's code.
"""

import dis
from collections import OrderedDict
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from ftsafe._torch import watched
from ftsafe.diagnose.detector.history import UNKNOWN, attributes_of

Step = tuple[Literal["constant", "local", "global", "attribute", "item"], Any]
Path = tuple[Step, ...]
"""Empty for an expression of any other kind."""

_LEAVES = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_ONLY_POPS = ("POP_", "STORE_", "DELETE_", "JUMP_", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "KW_NAMES", "RESUME")
_PADDING = 8  # under a handler of exceptions, the depth of the stack is not known


class Site(NamedTuple):
    offset: int
    action: Literal["load", "store", "store global", "in place"]
    owner: Path
    name: Path = ()
    value: Path = ()


def sites_in(code: CodeType) -> Iterator[Site]:
    stack: list[Path] = []
    at_jumps: dict[int, list[Path]] = {}
    has_left = False
    for step in dis.get_instructions(code):
        if has_left:
            stack = at_jumps.get(step.offset, [])
        elif (other := at_jumps.get(step.offset)) is not None:
            stack = [mine if mine == theirs else () for mine, theirs in zip(stack[::-1], other[::-1], strict=False)]
            stack.reverse()
        stack = [()] * (_PADDING - len(stack)) + stack
        yield from _sites_of(step, stack)
        if step.opcode in dis.hasjrel:
            at_jumps[step.argval] = _after_any(step, stack, jump=True)
        stack, has_left = _after(step, stack), step.opname.startswith(_LEAVES)


def _sites_of(step: dis.Instruction, stack: list[Path]) -> Iterator[Site]:
    operation, name = step.opname, _constant(step.argval)
    if operation == "LOAD_ATTR":
        yield Site(step.offset, "load", stack[-1], name)
    elif operation == "STORE_ATTR":
        yield Site(step.offset, "store", stack[-1], name, stack[-2])
    elif operation == "STORE_GLOBAL":
        yield Site(step.offset, "store global", (), name, stack[-1])
    elif operation == "STORE_SLICE":
        yield Site(step.offset, "in place", stack[-3])
    elif operation == "STORE_SUBSCR" or (operation == "BINARY_OP" and step.argrepr.endswith("=")):
        yield Site(step.offset, "in place", stack[-2])
    elif operation == "CALL" and step.arg == 3 and (("global", "setattr"),) in stack[-5:-3]:
        yield Site(step.offset, "store", *stack[-3:])


def _after(step: dis.Instruction, stack: list[Path]) -> list[Path]:
    operation, argument = step.opname, step.argval
    if operation.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return stack + [(("local", name),) for name in (argument if isinstance(argument, tuple) else [argument])]
    if operation == "STORE_FAST_LOAD_FAST":
        return [*stack[:-1], (("local", argument[1]),)]
    if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
        return stack + [(("global", argument),)] * dis.stack_effect(step.opcode, step.arg)
    if operation in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"):
        return [*stack, _constant(argument)]
    if operation == "LOAD_ATTR" and not dis.stack_effect(step.opcode, step.arg):
        return [*stack[:-1], stack[-1] and (*stack[-1], ("attribute", argument))]
    if operation == "BINARY_SUBSCR" or (operation == "BINARY_OP" and step.argrepr == "[]"):
        return [*stack[:-2], stack[-2] and (*stack[-2], ("item", stack[-1]))]
    if operation == "COPY" and argument <= len(stack):
        return [*stack, stack[-argument]]
    if operation == "SWAP" and argument <= len(stack):
        return [*stack[:-argument], stack[-1], *stack[1 - argument : -1], stack[-argument]]
    return _after_any(step, stack, jump=False)


def _after_any(step: dis.Instruction, stack: list[Path], *, jump: bool) -> list[Path]:
    effect = dis.stack_effect(step.opcode, step.arg, jump=jump)
    if step.opname.startswith(_ONLY_POPS):
        return stack[: len(stack) + min(effect, 0)]
    # Most take the top off, and one that only adds to the stack is told by its name.
    kept = len(stack) if step.opname.startswith(("PUSH_NULL", "BUILD_")) and effect > 0 else len(stack) - 1
    kept = max(min(kept, len(stack) + effect - 1), 0)
    return stack[:kept] + [()] * (len(stack) + effect - kept)


def _constant(value: object) -> Path:
    return (("constant", value),)


def calls_that_may_name(keyword: str, code: CodeType) -> set[int]:
    """Return the offsets of the calls that are given `keyword=`, or a `**` that may hold it."""
    found, is_named = set(), False
    for step in dis.get_instructions(code):
        if step.opname == "CALL_FUNCTION_EX" or (is_named and step.opname in ("CALL", "CALL_KW")):
            found.add(step.offset)
        if step.opname != "EXTENDED_ARG":
            names = code.co_consts[step.arg or 0] if step.opname in ("KW_NAMES", "LOAD_CONST") else ()
            is_named = type(names) is tuple and keyword in names
    return found


def resolve(frame: FrameType, path: Path) -> Any:
    """Return what the expression gives just now, or UNKNOWN."""
    found = UNKNOWN
    for kind, key in path:
        if kind == "constant":
            found = key
        elif kind == "local":
            found = frame.f_locals.get(key, UNKNOWN)
        elif kind == "global":
            found = frame.f_globals.get(key, UNKNOWN)
        elif watched.is_tensor(found):
            found = found if kind == "item" or key in ("data", "T") else UNKNOWN  # the same memory
        else:
            found = attribute(found, key) if kind == "attribute" else _item(found, resolve(frame, key))
    return found


def attribute(owner: object, name: str) -> Any:
    inside = attributes_of(owner)
    for table in (inside, *watched.tables_in(inside)):
        if (found := table.get(name, UNKNOWN)) is not UNKNOWN:
            return found
    is_class = issubclass(type(owner), type)
    for kind in type.mro(owner if is_class else type(owner)):  # type: ignore[arg-type]
        if (found := vars(kind).get(name, UNKNOWN)) is not UNKNOWN:
            return (
                found if (is_class and type(found) is FunctionType) or not hasattr(type(found), "__get__") else UNKNOWN
            )
    if issubclass(type(owner), ModuleType) and (wrapped := inside.get("m")):  # as torch.backends wraps its modules
        return attributes_of(wrapped).get(name, UNKNOWN)
    return UNKNOWN


def _item(owner: Any, key: object) -> Any:
    if type(key) not in (int, str):
        return UNKNOWN
    if type(owner) in (dict, OrderedDict):
        return owner.get(key, UNKNOWN)
    if type(owner) in (list, tuple):
        return owner[key] if isinstance(key, int) and -len(owner) <= key < len(owner) else UNKNOWN
    children = attributes_of(owner).get(watched.CHILDREN) or {}
    if isinstance(key, int) and key < 0:
        key += len(children)
    return children.get(str(key), UNKNOWN)
