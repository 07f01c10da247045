"""Which loops a function has."""

import dis
import sys
from functools import lru_cache
from itertools import pairwise
from types import CodeType

_ENDLESS_ITERATORS = ("iter", "count", "cycle", "repeat")


@lru_cache(maxsize=1024)
def loops_in(code: CodeType) -> frozenset[str]:
    """Return "for" and "while", as far as the code has such loops. A `for` over `iter` or `count` is a `while`."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    loops = {"for" for step in steps if step.opname == "FOR_ITER"}
    for step in steps:
        if step.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):  # handlers come last, and jump back
            break
        jumps_back = "BACKWARD" in step.opname and step.opname != "JUMP_BACKWARD_NO_INTERRUPT"
        if jumps_back and next(each for each in steps if each.offset >= step.argval).opname != "FOR_ITER":
            loops.add("while")
    named = (each.argval for last, each in pairwise(steps) if "GLOBAL" in each.opname or last.argval == "itertools")
    return frozenset(loops | {"while"} if loops and any(name in _ENDLESS_ITERATORS for name in named) else loops)
