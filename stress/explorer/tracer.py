"""Turns sys.monitoring events into steps of the thread that they happen on.

What runs for every line avoids `dict.get`: on 3.13t it spins for 15 microseconds on a value from another thread.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType

from ftsafe._process.monitoring import UNRESERVED_IDS, Monitor, frame_of, restart
from ftsafe.stress.explorer.execution import Execution, here
from ftsafe.stress.explorer.places import CodePlaces, Place, is_own, places_in


class Tracer:
    def __init__(self) -> None:
        self.execution: Execution | None = None
        self.places: dict[tuple[str, int], Place] = {}
        self.monitor = Monitor(
            LINE=self.on_line, PY_START=self.on_start, JUMP=self.on_jump, INSTRUCTION=self.on_instruction
        )
        self._codes: dict[int, CodePlaces] = {}  # by id: hashing a code object reads all its constants

    def on_line(self, code: CodeType, line: int) -> object:
        try:  # not by a call, which would be a tenth of a step
            places = self._codes[id(code)]
        except KeyError:
            places = self._places_in(code)
        actor = here.actor
        place = places.lines[line] if line in places.lines else None  # noqa: SIM401
        if place is None and not places.is_plumbing:
            return sys.monitoring.DISABLE
        if actor is None:
            # A new thread must get through threading's own start-up, which holds locks that its parent needs.
            if self.execution is None or code.co_filename == threading.__file__:
                return None
            if (actor := self.execution.meet_stranger(place)) is None:
                return None
        if place is not None:
            actor.execution.step(actor, place)
            return None
        actor.execution.pass_through(actor)
        if code.co_filename == threading.__file__:
            if code.co_name == "start":
                actor.execution.adopt(frame_of(code).f_locals["self"], actor)
            elif code.co_name == "invoke_excepthook":
                actor.execution.blame(actor, sys.exception())
        return None

    def on_start(self, code: CodeType, offset: int) -> object:
        """On 3.14, a lambda or a one-line function gives its line event only while its start is monitored too."""
        first_line = next((line for start, end, line in code.co_lines() if start <= offset + 2 < end), None)
        return None if first_line == code.co_firstlineno and not is_own(code.co_filename) else sys.monitoring.DISABLE

    def on_jump(self, code: CodeType, source: int, target: int) -> object:
        """A loop on one line gives no further line events, and could not be stopped."""
        if target <= source:
            ends = {line for start, end, line in code.co_lines() if start <= source < end or start <= target < end}
            if len(ends) == 1 and (line := ends.pop()) is not None:
                return self.on_line(code, line)
        return sys.monitoring.DISABLE

    def on_instruction(self, code: CodeType, offset: int) -> object:
        if (place := self._places_in(code).stores.get(offset)) is None:
            return sys.monitoring.DISABLE
        if (actor := here.actor) is not None:
            actor.execution.step(actor, place)
        return None

    def _places_in(self, code: CodeType) -> CodePlaces:
        try:
            return self._codes[id(code)]
        except KeyError:
            pass
        places = self._codes[id(code)] = places_in(code, self.places)
        if places.stores:
            self.monitor.watch(code, "INSTRUCTION")
        return places


@contextmanager
def tracing() -> Iterator[Tracer]:
    tracer = Tracer()
    if not tracer.monitor.is_available():
        users = " and ".join(repr(sys.monitoring.get_tool(tool)) for tool in UNRESERVED_IDS)
        raise RuntimeError(f"explore() needs a free sys.monitoring tool id, but {users} hold them")
    try:
        restart()  # an earlier search has switched locations off
        tracer.monitor.watch_everywhere("LINE", "PY_START", "JUMP")
        yield tracer
    finally:
        tracer.monitor.close()
