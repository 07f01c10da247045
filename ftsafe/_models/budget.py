"""What the barriers have cost a call. Past a budget it considers taking a turn instead."""

from time import perf_counter

from ftsafe._models.calls import Call
from ftsafe._sync.request import blocks

EVENT_SECONDS, QUICK_SECONDS = 3e-7, 1e-6
"""About what an event costs, and one with a look at its operand. To time those would double them."""
_LONGEST_JUDGEMENT = 1e-5
"""A longer one was a wait or a walk, which is no steady cost."""
_get_blocks = blocks.get


def watched_call() -> Call | None:
    """Return the innermost call that the running code is inside, if that depends on barriers."""
    for block in _get_blocks():
        if type(block) is Call and block.is_open and not block.is_unwatched:
            return block
    return None


def charge(call: Call, began: float) -> None:
    charge_for(call, EVENT_SECONDS + min(perf_counter() - began, _LONGEST_JUDGEMENT))


def charge_for(call: Call, seconds: float) -> None:
    call.overhead += seconds
    if call.overhead > call.budget:
        call.go_unwatched()
