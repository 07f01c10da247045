"""The queues and the byte budget, under one mutex.

A task waits in the lane of the devices that may run it, and a worker takes the oldest task from its device's lanes.
A task that counts bytes is first charged, all at once, to one device with room, and until then its submitter waits.

Ctrl-C may interrupt a submitter between any two calls. So whether work remains is read from the queues and the
workers, never from a count, and an interrupted submitter cancels its task and wakes every worker. The mutex is
re-entrant because a dropped pool's finalizer may run anywhere. No user code is called under it.
"""

import logging
import time
from _thread import RLock
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from functools import wraps
from threading import Condition
from typing import Any, TypeVar, cast

from ftsafe._process.fork import ForkAware
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe.pool.devices import Device, DeviceStats, Lane, PoolTask, WorkerRecord
from ftsafe.pool.task import NAP, TAKEN, WAITING, WITHDRAWN, refuse_own_worker, this_thread

logger = logging.getLogger("ftsafe.pool")


Method = TypeVar("Method", bound=Callable[..., Any])


def _locked(method: Method) -> Method:
    """Hold the mutex, on a thread that Ctrl-C can reach. On 3.14 it can leave a lock taken by `with` held."""

    @wraps(method)
    def locked(scheduler: "Scheduler", *args: Any) -> Any:
        try:
            scheduler._mutex.acquire()
            return method(scheduler, *args)
        finally:
            try:  # entering `suppress` could itself be interrupted
                scheduler._mutex.release()
            except RuntimeError as error:  # interrupted while it did not have the mutex
                pass_on_interruption(error)

    return cast(Method, locked)


class Scheduler(ForkAware):
    def __init__(self, devices: list[Device]) -> None:
        self.devices = devices
        self.is_closed = False
        self.is_abandoned = False
        """Whether waiting tasks have been given up, by Ctrl-C or `cancel_futures`."""
        self.fault: tuple[str, BaseException | None] | None = None
        self._mutex = RLock()
        self._changed = Condition(self._mutex)
        self._watchers = 0
        self._uncharged: deque[PoolTask] = deque()
        self._last_number = 0
        self._lanes: dict[tuple[Device, ...], Lane] = {(device,): device.own_lane for device in devices}
        super().__init__()

    @_locked
    def lane_for(self, devices: tuple[Device, ...]) -> Lane:
        return self._lanes.get(devices) or self._lanes.setdefault(devices, Lane(devices))

    def submit(self, task: PoolTask) -> None:
        try:
            if (worker := self._accept(task)) is not None:
                worker.wake()  # only now, or the first thing it did would be to wait for the mutex
        except BaseException:
            task.cancel()  # nobody will get this future
            self._wake_all()
            raise

    def take(self, worker: WorkerRecord) -> PoolTask | None:
        """Return the worker's next task, or list the worker as idle."""
        device = worker.device
        with self._mutex:
            oldest = None
            for lane in device.lanes:
                tasks = lane.tasks
                while tasks and tasks[0].stage is not WAITING:
                    tasks.popleft()
                if tasks and (oldest is None or tasks[0].number < oldest[0].number):
                    oldest = tasks
            if oldest is None:
                worker.is_busy = False
                if not worker.is_listed:
                    worker.is_listed = True
                    device.idle.append(worker)
                if self._watchers:
                    self._changed.notify_all()
                return None
            task = worker.task = oldest.popleft()
            task.stage = TAKEN
            worker.is_busy = True
            if worker.is_listed:
                worker.is_listed = False
                device.idle.remove(worker)
            if task.lane.only is None:
                device.submitted += 1
            for lane in device.lanes:
                if lane.tasks and lane is not task.lane:  # this worker may have been woken for that lane
                    self._wake_one_for(lane)
            return task

    @_locked
    def refund(self, task: PoolTask) -> None:
        if (device := task.charged_to) is not None:
            device.bytes_in_flight -= task.nbytes
            task.charged_to = None
        self._charge_what_fits()

    @_locked
    def withdraw(self, task: PoolTask) -> None:
        """Take back a task that has not started. It stays in its queue, to be skipped."""
        if task.stage is not WAITING:
            return
        task.stage = WITHDRAWN
        self._count_unstarted(task).cancelled += 1
        self.refund(task)
        self._changed.notify_all()

    @_locked
    def wait(self, devices: tuple[Device, ...], timeout: float | None) -> None:
        refuse_own_worker(self, "its own pool")
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        self._watchers += 1
        try:
            while any(device.is_busy or self.has_unstarted_for(device) for device in devices):
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"the pool still has tasks after {timeout:g} s")
                self._changed.wait(min(left, NAP))
        finally:
            self._watchers -= 1

    @_locked
    def has_unstarted_for(self, device: Device) -> bool:
        return any(device in task.lane.devices for task in self._unstarted(device.lanes))

    @_locked
    def stats(self) -> dict[str, DeviceStats]:
        return {device.name: device.stats() for device in self.devices}

    def close(self, *, cancel: bool = False) -> None:
        withdrawn: list[PoolTask] = []
        try:
            self._close(withdrawn if cancel else None)
            for task in withdrawn:
                task.end_if_withdrawn()
        except BaseException:  # from an interruption or a callback. Nobody else would end the rest
            for task in withdrawn:
                task.end_if_withdrawn()
            raise

    def break_down(self, device: Device, cause: BaseException) -> bool:
        """Fail all that waits, after an error from which a device does not recover. True for the first such error."""
        with self._mutex:
            if self.fault is not None:
                return False
            self.fault = f"{device.name} failed for good with {type(cause).__name__}", cause
            self.close()
            unstarted = list(self._unstarted(self._lanes.values()))
            for task in unstarted:
                task.stage = TAKEN  # so that nobody else takes or cancels it
            for task in unstarted:
                self._count_unstarted(task).failed_unstarted += 1
                self.refund(task)
        logger.error("%s; failing %d waiting tasks", self.broken(), len(unstarted), exc_info=cause)
        for task in unstarted:
            task.end(error=self.broken())
        return True

    def broken(self) -> BrokenExecutor:
        assert self.fault is not None
        reason, cause = self.fault
        error = BrokenExecutor(f"this DevicePool is broken: {reason}" + ("" if cause is None else f": {cause}"))
        error.__cause__ = cause
        return error

    def after_fork(self) -> None:
        self._mutex = RLock()
        self._changed = Condition(self._mutex)
        self.is_closed, self.fault = True, ("its workers did not survive a fork; make a new pool in the child", None)
        for task in self._unstarted(self._lanes.values()):
            task.orphan(self.broken())
        for device in self.devices:
            for worker in device.workers:
                worker.after_fork(self.broken())
            device.idle.clear()
            device.bytes_in_flight = 0

    @_locked
    def _accept(self, task: PoolTask) -> WorkerRecord | None:
        if self.is_closed:
            task.stage = WITHDRAWN  # so that it is not counted
            raise self.broken() if self.fault else RuntimeError("cannot submit to a DevicePool after shutdown")
        task.number = self._last_number = self._last_number + 1
        if (only := task.lane.only) is not None:
            only.submitted += 1
        if not task.nbytes:
            task.lane.tasks.append(task)
            return self._claim_idle_worker(task.lane)
        self._uncharged.append(task)
        self._charge_what_fits()
        # A worker goes on at once: the room that it would wait for may be its own task's.
        while task.charged_to is None and task.stage is WAITING and this_thread.scheduler is not self:
            self._changed.wait(NAP)
        return None

    @_locked
    def _close(self, withdrawn: list[PoolTask] | None) -> None:
        """Given a list, withdraw the tasks that have not started, and add them to it first."""
        self.is_closed = True
        self.is_abandoned |= withdrawn is not None
        self._wake_all()
        if withdrawn is not None:
            withdrawn += self._unstarted(self._lanes.values())
            for task in withdrawn:
                self.withdraw(task)

    def _wake_one_for(self, lane: Lane) -> None:
        if (worker := self._claim_idle_worker(lane)) is not None:
            worker.wake()

    def _claim_idle_worker(self, lane: Lane) -> WorkerRecord | None:
        for device in lane.devices:
            if device.idle:
                worker = device.idle[-1]  # the one that ran last has the warmest caches
                worker.is_listed = False
                del device.idle[-1]
                return worker
        return None

    @_locked
    def _wake_all(self) -> None:
        for device in self.devices:
            for worker in device.workers:
                worker.wake()

    def _charge_what_fits(self) -> None:
        """In order of arrival for each device, so that small tasks cannot starve a large one."""
        spoken_for: set[Device] = set()
        position = 0
        while position < len(self._uncharged) and len(spoken_for) < len(self.devices):
            task = self._uncharged[position]
            if task.stage is WAITING and task.charged_to is None:
                roomy = [
                    each for each in task.lane.devices if each not in spoken_for and each.has_room_for(task.nbytes)
                ]
                if not roomy:
                    spoken_for.update(task.lane.devices)
                    position += 1
                    continue
                self._charge(task, min(roomy, key=lambda device: device.bytes_in_flight / len(device.workers)))
            del self._uncharged[position]

    def _charge(self, task: PoolTask, device: Device) -> None:
        # No call until the task is queued, so Ctrl-C cannot come between these.
        device.submitted += task.lane.only is None
        device.bytes_in_flight += task.nbytes
        task.charged_to, task.lane = device, device.own_lane
        device.own_lane.tasks.append(task)
        self._wake_one_for(device.own_lane)
        self._changed.notify_all()

    def _unstarted(self, lanes: Iterable[Lane]) -> Iterator[PoolTask]:
        for tasks in (*(lane.tasks for lane in lanes), self._uncharged):
            yield from (task for task in tasks if task.stage is WAITING)

    def _count_unstarted(self, task: PoolTask) -> Device:
        device = task.lane.devices[0]
        device.submitted += task.lane.only is None or not task.number  # Ctrl-C came before it was counted
        return device
