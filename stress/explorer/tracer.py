"""Turns sys.monitoring events into steps of the thread that they happen on.

What runs for every line avoids `dict.get`: on 3.13t it spins for 15 microseconds on a value from another thread.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from ftsafe.stress.explorer.execution import Execution, here
from ftsafe.stress.explorer.places import CodePlaces, Place, is_own, places_in

_TOOL_IDS = (4, 3)  # the two that Python does not reserve


class Tracer:
    def __init__(self, tool: int) -> None:
        self.execution: Execution | None = None
        self.places: dict[tuple[str, int], Place] = {}
        self._tool = tool
        self._codes: dict[int, CodePlaces] = {}  # by id: hashing a code object reads all its constants

    def on_line(self, code: CodeType, line: int) -> object:
        places, actor = self._places_in(code), here.actor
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
                actor.execution.adopt(sys._getframe(1).f_locals["self"], actor)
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

    def forget_codes(self) -> None:
        for places in list(self._codes.values()):
            if places.stores:
                sys.monitoring.set_local_events(self._tool, places.code, 0)

    def _places_in(self, code: CodeType) -> CodePlaces:
        try:
            return self._codes[id(code)]
        except KeyError:
            pass
        places = self._codes[id(code)] = places_in(code, self.places)
        if places.stores:
            sys.monitoring.set_local_events(self._tool, code, sys.monitoring.events.INSTRUCTION)
        return places


@contextmanager
def tracing() -> Iterator[Tracer]:
    monitoring, events = sys.monitoring, sys.monitoring.events
    tool = next((tool for tool in _TOOL_IDS if monitoring.get_tool(tool) is None), None)
    if tool is None:
        users = " and ".join(repr(monitoring.get_tool(tool)) for tool in _TOOL_IDS)
        raise RuntimeError(f"explore() needs a free sys.monitoring tool id, but {users} hold them")
    monitoring.use_tool_id(tool, "ftsafe")
    tracer = Tracer(tool)
    callbacks: dict[int, Any] = {
        events.LINE: tracer.on_line,
        events.PY_START: tracer.on_start,
        events.JUMP: tracer.on_jump,
        events.INSTRUCTION: tracer.on_instruction,
    }
    try:
        for event, callback in callbacks.items():
            monitoring.register_callback(tool, event, callback)
        monitoring.restart_events()  # whoever had this id before may have switched locations off
        monitoring.set_events(tool, events.LINE | events.PY_START | events.JUMP)
        yield tracer
    finally:
        monitoring.set_events(tool, 0)
        for event in callbacks:
            monitoring.register_callback(tool, event, None)
        tracer.forget_codes()
        monitoring.free_tool_id(tool)
