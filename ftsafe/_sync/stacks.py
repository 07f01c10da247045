"""Stacks for messages about waits."""

from __future__ import annotations

import _thread
import sys
from types import FrameType

from ftsafe._process.threads import is_runnable

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from typing import Any

Places = list[tuple[str, int, str, None]]
_STACK_DEPTH = 12


def places(frame: FrameType | None) -> Places:
    """Return the top of a stack, without ftsafe's frames. Its thread must not be running, unless it is the caller's."""
    found: Places = []
    while frame is not None and len(found) < _STACK_DEPTH:
        if not frame.f_globals.get("__name__", "").startswith(("ftsafe._", "contextlib")):
            found.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, None))
        frame = frame.f_back
    return found[::-1]


def describe(story: str, stack: Any) -> str:
    import traceback

    return f"{story}:\n{''.join(traceback.format_list(stack)).rstrip()}"


def stack_of(thread: int | None) -> Places:
    """Return the stack of a thread, or nothing if it is running: to read its frames then can crash the interpreter."""
    if thread is None or (thread != _thread.get_ident() and is_runnable(thread)):
        return []
    return places(sys._current_frames().get(thread))
