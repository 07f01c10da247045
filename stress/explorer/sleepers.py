"""Whether threads are running or blocked, as the kernel sees it.

Asking the kernel covers every way to block (a lock made before the run, a queue, an import, a C++ mutex)
without replacing any of them. It is also independent of load: a thread that merely lacks a core is runnable,
and so is a woken one from the moment its waker's call returns. Without /proc, silence is the only evidence.
"""

import os
import time
from collections.abc import Collection, Iterable
from threading import get_native_id

TASKS = "/proc/self/task"
_SHORT_SLEEP = 0.05
"""A `time.sleep` up to this long counts as running, so that schedules do not depend on when it ends."""
_SILENCE = 0.02
_BUSY = 0.25
"""How long a thread that is not part of the run may keep everyone waiting, before it counts as background."""


class Sleepers:
    def __init__(self) -> None:
        self.is_exact = bool(_read(get_native_id(), "stat"))
        self._naps: dict[int, tuple[int, float]] = {}
        self._busy_since: dict[int, float] = {}
        self._background: set[int] = set()

    def are_asleep(self, tasks: Iterable[int]) -> bool:
        """Look twice: one thread may wake another and fall asleep between two readings."""
        if not self.is_exact:
            time.sleep(_SILENCE)
            return True
        readings = {}
        for task in tasks:
            readings[task] = self._asleep_at(task)
            if readings[task] is None:
                return False
        return all(self._asleep_at(task) == clock for task, clock in readings.items())

    def outsiders(self, insiders: Collection[int]) -> list[int]:
        """Return the process's other threads, C libraries' included."""
        tasks = map(int, os.listdir(TASKS)) if self.is_exact else ()
        return [task for task in tasks if task not in insiders and task != get_native_id()]

    def at_work(self, outsiders: Iterable[int]) -> bool:
        """Say whether an outsider may be working for a blocked thread, and about to wake it."""
        now = time.monotonic()
        busy = [task for task in outsiders if task not in self._background and self._asleep_at(task) is None]
        self._busy_since = {task: self._busy_since.get(task, now) for task in busy}
        self._background.update(task for task, since in self._busy_since.items() if now - since > _BUSY)
        return bool(busy)

    def is_gone(self, task: int) -> bool:
        return self.is_exact and _state(task) in b"ZX"

    def waits_for_ever(self, task: int) -> bool:
        """Say whether the thread waits for another thread, with no time limit."""
        return b"futex" in _read(task, "wchan") and _read(task, "syscall").split()[4:5] == [b"0x0"]

    def wakes_by_itself(self, task: int) -> bool:
        return _state(task) not in b"SZX" or b"nanosleep" in _read(task, "wchan")

    def _asleep_at(self, task: int) -> int | None:
        """Return the CPU time of a blocked thread, or None for a running one."""
        state = _state(task)
        if state in b"ZX":
            return 0
        if state != b"S":
            return None
        try:
            clock = time.clock_gettime_ns(~task << 3 | 6)  # the id of a thread's CPU clock on Linux
        except OSError:
            clock = 0
        if b"nanosleep" in _read(task, "wchan"):
            if self._naps.get(task, (None,))[0] != clock:
                self._naps[task] = clock, time.monotonic()
            if time.monotonic() - self._naps[task][1] < _SHORT_SLEEP:
                return None
        return clock


def _state(task: int) -> bytes:
    return _read(task, "stat").rpartition(b") ")[2][:1] or b"X"


def _read(task: int, name: str) -> bytes:
    try:
        descriptor = os.open(f"{TASKS}/{task}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, 256)
        finally:
            os.close(descriptor)
    except OSError:
        return b""
