"""One `sys.monitoring` tool id for all of ftsafe.

Python has six ids and reserves four, for debuggers, coverage, profilers and optimizers. Each part of ftsafe makes a
`Monitor`, and gets only the events that it asked for. A location is switched off once every monitor that listens
there has returned `DISABLE`. Python 3.11 has no such events, and there `is_available` is false.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType, FrameType
from weakref import ref

from ftsafe._process.fork import LeafLock

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from typing import Any

_monitoring: Any = getattr(sys, "monitoring", None)
DISABLE: object = getattr(_monitoring, "DISABLE", None)
UNRESERVED_IDS = (4, 3)
_lock = LeafLock()
_monitors: list[Monitor] = []
_tool: int | None = None


class Monitor:
    """`callbacks` are by the event's name. They find the monitored frame with `frame_of`."""

    def __init__(self, **callbacks: Callable[..., object]) -> None:
        self._callbacks = callbacks
        self._everywhere = 0
        self._local: dict[int, tuple[int, ref[CodeType]]] = {}  # by id: hashing a code object reads its constants

    def is_available(self) -> bool:
        """Take the tool id, if that has not been done. False if there is none to be had."""
        if self not in _monitors and _monitoring is not None:
            with _lock:
                if self not in _monitors and _take_an_id():
                    for name in self._callbacks:
                        _register(name, [each for each in (*_monitors, self) if name in each._callbacks])
                    _monitors.append(self)
        return self in _monitors

    def watch(self, code: CodeType, *events: str) -> None:
        """Get exactly `events` from `code`. A change stops every thread for a moment."""
        key, mask = id(code), _mask(events)
        if mask == self._mask_for(key) or not self.is_available():
            return
        with _lock:
            others = _union(each._mask_for(key) for each in _monitors if each is not self)
            _monitoring.set_local_events(_tool, code, mask | others)
            self._local[key] = mask, ref(code, partial(self._local.pop, key))  # last: it says that they are on
            if mask & (others | _union(each._everywhere for each in _monitors)):  # they may have switched some off
                restart()

    def watch_everywhere(self, *events: str) -> None:
        if (mask := _mask(events)) != self._everywhere and self.is_available():
            with _lock:
                self._everywhere = mask
                _monitoring.set_events(_tool, _union(each._everywhere for each in _monitors))
                if any(name in each._callbacks for each in _monitors if each is not self for name in events):
                    restart()

    def close(self) -> None:
        """Stop all of this monitor's events. The tool id stays taken."""
        if self in _monitors:
            self.watch_everywhere()
            for _, reference in list(self._local.values()):
                if (code := reference()) is not None:
                    self.watch(code)
            with _lock:
                _monitors.remove(self)
                for name in self._callbacks:
                    _register(name, [each for each in _monitors if name in each._callbacks])

    def _mask_for(self, key: int) -> int:
        return self._local.get(key, (0,))[0]


def restart() -> None:
    """Switch every location on again. Python does that for all tools, which then see each of theirs once more."""
    if _tool is not None:
        _monitoring.restart_events()


def frame_of(code: CodeType) -> FrameType:
    """In a callback: return the frame that the event is about."""
    frame = sys._getframe(2)
    while frame.f_code is not code and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _take_an_id() -> bool:
    global _tool
    if _tool is None:
        _tool = next((tool for tool in UNRESERVED_IDS if _monitoring.get_tool(tool) is None), None)
        if _tool is not None:
            _monitoring.use_tool_id(_tool, "ftsafe")
    return _tool is not None


def _register(name: str, listeners: list[Monitor]) -> None:
    event, callbacks = getattr(_monitoring.events, name), [(each, each._callbacks[name]) for each in listeners]

    def fan_out(code: CodeType, *details: object) -> object:
        key, all_disable = id(code), None
        for each, callback in callbacks:
            if (each._everywhere | each._mask_for(key)) & event:
                all_disable = callback(code, *details) is DISABLE and all_disable is not False
        return DISABLE if all_disable else None

    only = listeners[0]._callbacks[name] if listeners else None
    _monitoring.register_callback(_tool, event, fan_out if len(listeners) > 1 else only)


def _mask(events: tuple[str, ...]) -> int:
    return _union(getattr(_monitoring.events, name) for name in events) if _monitoring else 0


def _union(masks: Iterable[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union
