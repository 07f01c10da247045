"""A thread under the explorer's control."""

import sys
import threading
from _thread import allocate_lock
from collections import defaultdict
from itertools import islice
from traceback import FrameSummary, walk_stack
from types import FrameType
from typing import TYPE_CHECKING

from ftsafe.stress.explorer.places import is_own
from ftsafe.stress.explorer.schedule import Schedule, Switch

if TYPE_CHECKING:
    from ftsafe.stress.explorer.execution import Execution


class Actor:
    def __init__(self, execution: "Execution", number: int, family: int, schedule: Schedule) -> None:
        self.execution = execution
        self.number = number
        self.family = family
        """The given thread that started this one, directly or not."""
        self.thread: threading.Thread
        self.switches: dict[int, dict[int, Switch]] = {}
        for switch in schedule.switches:
            if switch.thread == number:
                self.switches.setdefault(switch.key, {})[switch.visit] = switch
        self.visits: dict[int, int] = defaultdict(int)
        self.stops = 0

        self.is_ready = False
        """Parked, and able to run when given the turn."""
        self.is_done = False
        self.is_settling = False
        self.has_just_resumed = False
        self.may_have_woken_another = False
        self.request: Switch | None = None
        self.turn = allocate_lock()
        self.turn.acquire()

    @property
    def is_loose(self) -> bool:
        """Running or blocked, in code that the explorer does not control."""
        return not (self.is_ready or self.is_done)

    def stack(self) -> list[FrameSummary]:
        """Only for a thread that is parked or blocked: reading a running thread's frames can crash."""
        return stack_from(sys._current_frames().get(self.thread.ident or 0))


def stack_from(frame: FrameType | None) -> list[FrameSummary]:
    """Return the innermost frames, outermost first, without the explorer's own."""
    found = [
        FrameSummary(each.f_code.co_filename, line, each.f_code.co_qualname, lookup_line=False)
        for each, line in (islice(walk_stack(frame), 60) if frame else ())
        if not is_own(each.f_code.co_filename)
    ]
    while found and found[-1].filename == threading.__file__:
        found.pop()
    return found[::-1]
