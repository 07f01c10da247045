"""What the barriers have cost a call. Past a budget it considers taking a turn instead."""

import sys
from time import perf_counter

from ftsafe._models.calls import Call, frames_of_the_call, models
from ftsafe._models.mutexes import SURE_WAITS
from ftsafe._models.watching import codes
from ftsafe._sync.modes import writing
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
        _go_unwatched(call)


def _go_unwatched(call: Call) -> None:
    """If barriers have made up most of the call so far, take all of the object instead, unless that would wait."""
    call.budget = 2 * call.overhead
    call.signature.waits_for_threads |= _may_wait_later()
    if call.is_mostly_overhead() and not call.may_be_endless:
        wanted = writing(everything := call.parts.everything())
        if not any(other is not call and other.mode.conflicts(wanted) for other in list(models.holders)):
            call.write(call.why_hot(), everything, is_known=True)
            call.is_unwatched = True


def _may_wait_later() -> bool:
    """Say whether one of the running call's functions names a way to wait for another thread."""
    for frame in frames_of_the_call(sys._getframe()):
        known = codes.get(id(frame.f_code))
        if known and known.is_watched and not known.is_librarys and not SURE_WAITS.isdisjoint(frame.f_code.co_names):
            return True
    return False
