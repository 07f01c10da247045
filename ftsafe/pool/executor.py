"""`ftsafe.DevicePool`."""

import atexit
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager
from typing import Any, Literal, ParamSpec, TypeVar

import torch

from ftsafe._devices.oom import in_flight_counters
from ftsafe._overrides.propagation import inherited, jobs
from ftsafe._sizes import parse_count, parse_size
from ftsafe.pool.devices import Device, DeviceStats, Lane, PoolTask, byte_limits, matching, worker_counts
from ftsafe.pool.janitor import Janitor
from ftsafe.pool.modes import current_modes
from ftsafe.pool.scheduler import Scheduler
from ftsafe.pool.streams import origins_of, tensors_in
from ftsafe.pool.task import NAP, Task, refuse_own_worker, this_thread
from ftsafe.pool.worker import Worker

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_schedulers: dict[int, "weakref.ref[Scheduler]"] = {}


class DevicePool(Executor):
    """An Executor whose worker threads are pinned to devices. It does not need `install()`.

    `workers` maps devices or their types to counts, as in `{"cuda": 1, "cuda:0": 2, "cpu": 4}`; by default one for
    each accelerator and up to four for the CPU. `max_bytes`, such as `"5GB"`, `"5 GiB"` or such a mapping, bounds the
    bytes in flight on each device. `empty_cache_every` empties an accelerator's cache after that many tasks.
    `warmup(device)` runs on each worker before the constructor returns.
    """

    def __init__(
        self,
        workers: Mapping[Any, int] | None = None,
        max_bytes: int | str | Mapping[Any, int | str] | None = None,
        empty_cache_every: int | None = None,
        *,
        warmup: Callable[[Any], object] | None = None,
    ) -> None:
        counts = worker_counts(workers)
        limits = byte_limits(max_bytes, counts)
        every = None if empty_cache_every is None else parse_count(empty_cache_every, "empty_cache_every")
        if warmup is not None and not callable(warmup):
            raise TypeError(f"warmup must be a function of the device, not {warmup!r}")

        # Accelerators first: they get the task when workers of both kinds are free.
        names = sorted(counts, key=lambda name: name == "cpu")
        self._devices = {name: Device(name, limits.get(name)) for name in names}
        self._scheduler = scheduler = Scheduler(list(self._devices.values()))
        self._janitor = Janitor(scheduler, every)
        self._any_lane = scheduler.lane_for(tuple(self._devices.values()))
        self._lanes: dict[Any, Lane] = {None: self._any_lane}
        self._has_budget = bool(limits)

        key, forget = id(scheduler), _schedulers.pop
        _schedulers[key] = weakref.ref(scheduler, lambda _: forget(key, None))
        weakref.finalize(self, scheduler.close).atexit = False  # workers do not refer to the pool
        try:
            self._start_workers(counts, warmup)
        except BaseException:
            scheduler.close()
            raise

    def submit(
        self, fn: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Future[Result]:
        """Run `fn` on the first free worker of any device."""
        return self._submit(self._any_lane, None, None, fn, args, kwargs)

    def on(self, device: Any = None, *, nbytes: int | str | None = None, after: Any = None) -> Executor:
        """Return an Executor for one device, or any of a type, whose tasks each count `nbytes` against `max_bytes`.

        They hold their worker until `after`, a device event or a `threading.Event`, has happened.
        """
        if not (
            after is None or hasattr(after, "synchronize") or (hasattr(after, "is_set") and hasattr(after, "wait"))
        ):
            raise TypeError(f"after must be a device event or a threading.Event, not {after!r}")
        size = None if nbytes is None else parse_size(nbytes, "nbytes", minimum=0)
        return _Placement(self, self._lane(device), size, after)

    def wait(self, device: Any = None, timeout: float | None = None) -> None:
        """Return once no task is running on `device` or waiting for it. Tasks' errors stay in their futures."""
        self._scheduler.wait(self._lane(device).devices, timeout)

    def stats(self) -> dict[str, DeviceStats]:
        """Return each device's counters, by its name.

        They are `workers`, `submitted`, `running`, `done`, `failed`, `cancelled`, `bytes_in_flight` and `cache_passes`.
        """
        return self._scheduler.stats()

    def janitor_paused(self) -> AbstractContextManager[None]:
        """Keep this pool from emptying the cache during a block. A pass that falls due is made at its end."""
        return self._janitor.paused()

    @staticmethod
    def current_device() -> Any:
        """Return the `torch.device` of the worker that calls this."""
        if this_thread.torch_device is None:
            raise RuntimeError("current_device() is for tasks, and this thread is not a DevicePool worker")
        return this_thread.torch_device

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if wait:
            refuse_own_worker(self._scheduler, "its own pool to shut down")
        self._scheduler.close(cancel=cancel_futures)
        if wait:
            _join(self._scheduler)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> Literal[False]:
        self.shutdown(cancel_futures=kind is not None and issubclass(kind, KeyboardInterrupt))
        return False

    def __repr__(self) -> str:
        return f"DevicePool(workers={ {name: len(device.workers) for name, device in self._devices.items()} })"

    def _submit(
        self, lane: Lane, nbytes: int | None, after: Any, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> PoolTask:
        if nbytes is None:
            nbytes = _bytes_in(args, kwargs) if self._has_budget else 0
        task: PoolTask = Task(
            self._scheduler, lane, nbytes, (jobs(fn), args, kwargs, current_modes(), inherited(), after)
        )
        if not self._scheduler.is_closed:  # a broken device would raise its own error, not the pool's
            task.origins = origins_of(lane.accelerators, (args, kwargs))
        self._scheduler.submit(task)
        return task

    def _lane(self, device: Any) -> Lane:
        lane = self._lanes.get(device) if isinstance(device, str | torch.device | None) else None
        if lane is None:
            devices = tuple(self._devices[name] for name in matching(device, self._devices, "this pool"))
            lane = self._lanes[device] = self._scheduler.lane_for(devices)
        return lane

    def _start_workers(self, counts: dict[str, int], warmup: Callable[[Any], object] | None) -> None:
        origins = origins_of(self._any_lane.accelerators, ()) if warmup else []
        started = []
        for name, device in self._devices.items():
            intra_op_threads = max(torch.get_num_threads() // counts[name], 1) if name == "cpu" else None
            for _ in range(counts[name]):
                device.workers.append(worker := Worker(self._scheduler, device, self._janitor))
                worker.start(intra_op_threads, warmup, origins)
                started.append(worker)
        for worker in started:
            worker.ready.result()


class _Placement(Executor):
    """What `DevicePool.on` returns. Shutting it down waits for its devices, and leaves the pool open."""

    def __init__(self, pool: DevicePool, lane: Lane, nbytes: int | None, after: Any) -> None:
        self._pool = pool
        self._lane = lane
        self._nbytes = nbytes
        self._after = after

    def submit(
        self, fn: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Future[Result]:
        return self._pool._submit(self._lane, self._nbytes, self._after, fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            raise ValueError("cancel_futures applies to the whole pool: call shutdown on the DevicePool itself")
        if wait:
            self._pool._scheduler.wait(self._lane.devices, None)


def _bytes_in_flight(name: str | None) -> dict[str, int]:
    """Return the bytes of each worker's task, by thread name, and those still "queued", over all open pools.

    Only those on the named device, if some pool has it. If none has, any worker may be the one that uses it.
    """
    devices = [device for scheduler in _live_schedulers() for device in scheduler.devices if device.is_busy]
    shares: Counter[str] = Counter()
    for device in [device for device in devices if name in (device.name, device.type)] or devices:
        running = {worker.name: task.nbytes for worker in device.workers if (task := worker.task) is not None}
        shares.update(running, queued=device.bytes_in_flight - sum(running.values()))
    return dict(+shares)


in_flight_counters.append(_bytes_in_flight)


def _bytes_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in((args, kwargs)))


def _live_schedulers() -> list[Scheduler]:
    return [scheduler for reference in _schedulers.copy().values() if (scheduler := reference()) is not None]


def _join(scheduler: Scheduler) -> None:
    try:
        for device in scheduler.devices:
            for worker in device.workers:
                while worker.thread is not None and worker.thread.is_alive():
                    worker.thread.join(NAP)
    except KeyboardInterrupt:
        scheduler.close(cancel=True)
        raise


@atexit.register
def _drain_at_exit() -> None:
    """Finish what was submitted, as ThreadPoolExecutor does, unless Ctrl-C is what ended the program."""
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    schedulers = _live_schedulers()
    for scheduler in schedulers if was_interrupted else ():
        scheduler.close(cancel=True)
    for scheduler in schedulers:
        scheduler.close()
        _join(scheduler)
