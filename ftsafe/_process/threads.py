"""What the kernel says of this process's threads. Outside Linux, the whole process stands for each."""

import sys
import time

from ftsafe._process.interrupts import suppress

_BUSY = 0.2
"""Of a core. A loop that polls with short sleeps uses a few percent."""


def cpu_seconds(thread: int) -> float:
    """Return the processor time that a thread has used, or 0 once it has ended."""
    if (task := _task_of(thread)) is not None:
        with suppress(OSError):
            return time.clock_gettime(~task << 3 | 6)  # `pthread_getcpuclockid` may crash on a thread that has ended
    return time.process_time() if thread in sys._current_frames() else 0


def is_runnable(thread: int) -> bool:
    """Say whether a thread is on a core, in line for one, or waiting for a disk."""
    with suppress(OSError), open(f"/proc/self/task/{_task_of(thread)}/stat", "rb") as status:
        return status.read().rpartition(b") ")[2][:1] != b"S"
    return False


def busy_share() -> float:
    """Return the share of a core above which a thread is at work. With the GIL, all threads share one core."""
    import threading

    return _BUSY / max(1, threading.active_count() / 4) if getattr(sys, "_is_gil_enabled", lambda: True)() else _BUSY


def _task_of(thread: int) -> int | None:
    import threading

    tasks = (each.native_id for each in threading.enumerate() if each.ident == thread)
    return next(tasks, None) if sys.platform == "linux" else None
