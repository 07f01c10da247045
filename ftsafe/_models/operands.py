"""Following the operand stack through bytecode: the part that does not depend on what the reader looks for."""

import dis
from collections.abc import Iterator
from typing import Generic, TypeVar

Slot = TypeVar("Slot")

NO_EFFECT = {"NOP", "RESUME", "EXTENDED_ARG", "NOT_TAKEN", "PRECALL", "DELETE_FAST"}
VARIABLE_MOVES = ("LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "STORE_DEREF")
_ONLY_POPS = ("POP_", "STORE_", "JUMP", "END_FOR", "LIST_", "DICT_", "SET_ADD", "MAP_ADD")


class Operands(Generic[Slot]):
    """A reader's stack, on which None is a value that it knows nothing about."""

    def __init__(self) -> None:
        self._stack: list[Slot | None] = []

    def _pop(self, count: int) -> list[Slot | None]:
        """Exception handlers begin with a stack that one pass does not know, so it may be too short."""
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _after_jump(self, step: dis.Instruction) -> list[Slot | None]:
        depth = len(self._stack) + dis.stack_effect(step.opcode, step.arg, jump=True)
        return [*self._stack, None, None][: max(depth, 0)]

    def _follow_any(self, step: dis.Instruction) -> None:
        """Follow an instruction that means nothing special to the reader."""
        name, place, stack = step.opname, step.argval, self._stack
        effect = dis.stack_effect(step.opcode, step.arg, jump=False)
        if name == "GET_ITER":  # from Python 3.15 a loop keeps two entries
            stack += self._pop(1) * (1 + effect)
        elif name in ("COPY", "SWAP"):
            stack[:0] = [None] * (place - len(stack))
            if name == "COPY":
                stack.append(stack[-place])
            else:
                stack[-1], stack[-place] = stack[-place], stack[-1]
        elif name.startswith(_ONLY_POPS):
            self._pop(-effect)
        elif effect > 0:
            stack += [None] * effect
        else:
            self._pop(1 - effect)
            stack.append(None)


def moves(step: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Yield "LOAD" or "STORE" with each variable. One instruction may move two, as STORE_FAST_LOAD_FAST does."""
    verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
    return zip(verbs, step.argval if isinstance(step.argval, tuple) else [step.argval], strict=True)
