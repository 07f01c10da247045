"""Empties the device cache every so many tasks.

It has no thread. The worker whose task makes a pass due does it, between tasks and through the device gate. If
copies keep the gate busy, or a graph is being captured, the pass is skipped and tried again after the next task.
"""

from _thread import RLock, allocate_lock
from collections.abc import Iterator
from contextlib import contextmanager

from ftsafe._devices import copy_gate
from ftsafe._process.fork import ForkAware
from ftsafe._torch import captures
from ftsafe.pool.scheduler import Scheduler


def is_from_a_capture(error: Exception) -> bool:
    """A call that a graph capture forbids fails that capture, and leaves the device usable."""
    return isinstance(error, RuntimeError) and "captur" in str(error).partition("\n")[0]


class Janitor(ForkAware):
    """`empty_cache` covers all devices of a type, so tasks are counted by type."""

    def __init__(self, scheduler: Scheduler, every: int | None) -> None:
        self._scheduler = scheduler
        self._every = every or 0
        types = [device.type for device in scheduler.devices if every and hasattr(device.backend, "empty_cache")]
        self._tasks_since_pass = dict.fromkeys(types, 0)
        self._pauses: set[object] = set()
        self._counting = allocate_lock()
        self._passing = RLock()
        for device_type in self._tasks_since_pass:
            if types.count(device_type) > 1:  # now, so that the first pass sees the copies in flight too
                copy_gate.gate_copies(device_type)
        super().__init__()

    def task_ended(self, device_type: str) -> None:
        if device_type in self._tasks_since_pass:
            with self._counting:
                self._tasks_since_pass[device_type] += 1
            self._pass_if_due(device_type)

    @contextmanager
    def paused(self) -> Iterator[None]:
        pause = object()
        try:
            self._pauses.add(pause)
            with self._passing:  # let a pass that has begun finish
                pass
            yield
        finally:
            self._pauses.discard(pause)
        for device_type in self._tasks_since_pass:
            self._pass_if_due(device_type)

    def after_fork(self) -> None:
        self._counting, self._passing = allocate_lock(), RLock()

    def _pass_if_due(self, device_type: str) -> None:
        if self._tasks_since_pass[device_type] < self._every or not self._passing.acquire(blocking=False):
            return
        devices = [device for device in self._scheduler.devices if device.type == device_type]
        try:
            tasks = self._tasks_since_pass[device_type]
            may_pass = tasks >= self._every and not self._pauses and not self._scheduler.fault
            if may_pass and not captures.is_underway(device_type) and copy_gate.try_empty_cache(device_type):
                with self._counting:
                    self._tasks_since_pass[device_type] -= tasks
                for device in devices:
                    device.cache_passes += 1
            return
        except Exception as error:
            if is_from_a_capture(error):
                return
            cause = error
        finally:
            self._passing.release()
        self._scheduler.break_down(devices[0], cause)
