"""Immortal objects, whose reference counts are never written, and so are not fought over by cores.

Python has no public way to make an object immortal once it is shared. `_Py_SetImmortal` is what the interpreter uses
for its own constants. It cannot be undone, and it writes fields that the object's first thread changes with no lock.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Iterable

_TESTED = {("cpython", 3, 14)}
_SECONDS_TO_END = 1.0
"""A loader does not wait for its pool's workers, so they may still be on their way out."""


def why_unsupported() -> str | None:
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        return "the GIL is on, so threads do not contend for reference counts"
    if (sys.implementation.name, *sys.version_info[:2]) not in _TESTED or hasattr(sys, "gettotalrefcount"):
        return f"it has been tested only on release builds of CPython 3.14t, and this is {sys.version}"
    return None


def wait_for_other_threads() -> list[str]:
    """Return the names of those that go on, whoever started them."""
    deadline = time.monotonic() + _SECONDS_TO_END
    # Unlike `_current_frames`, this lists a thread of C code that is between two callbacks.
    while (others := sys._current_exceptions().keys() - {threading.get_ident()}) and time.monotonic() < deadline:
        time.sleep(0.01)
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return sorted(names.get(ident, f"thread {ident}") for ident in others)


def make_immortal(objects: Iterable[object]) -> None:
    """No other thread may be running."""
    set_immortal = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("_Py_SetImmortal", ctypes.pythonapi))
    defer = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyUnstable_Object_EnableDeferredRefcount", ctypes.pythonapi))
    for each in map(ctypes.py_object, objects):  # given bare, ctypes would look up their attributes
        set_immortal(each)
        defer(each)  # that has cleared this flag, without which calls of a method are not specialised
