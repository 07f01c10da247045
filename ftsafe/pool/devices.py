"""Which devices there are, and the pool's record of each, with its lanes and workers."""

import os
from collections import deque
from collections.abc import Collection, Mapping
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, NamedTuple, TypeVar

import torch

from ftsafe._sizes import parse_count, parse_size
from ftsafe._torch.cuda import plug_in_type
from ftsafe.pool.task import Task

PoolTask = Task["Lane", "Device"]
Value = TypeVar("Value")

_MOST_CPU_WORKERS_BY_DEFAULT = 4


class DeviceStats(NamedTuple):
    workers: int
    submitted: int
    """A task that could go to several devices is counted once one of them has taken it."""
    running: int
    done: int
    """Those that returned a result."""
    failed: int
    cancelled: int
    bytes_in_flight: int
    cache_passes: int


class Lane:
    """The queue of tasks that any of `devices` may run."""

    def __init__(self, devices: "tuple[Device, ...]") -> None:
        self.devices = devices
        self.accelerators = [device.torch_device for device in devices if device.backend is not None]
        self.only = devices[0] if len(devices) == 1 else None
        self.tasks: deque[PoolTask] = deque()
        for device in devices:
            device.lanes.append(self)


class WorkerRecord:
    """What the scheduler knows of a worker."""

    def __init__(self, device: "Device") -> None:
        self.device = device
        self.name = f"ftsafe-{device.name}-{len(device.workers)}"
        self.thread: Thread | None = None
        self.task: PoolTask | None = None
        self.is_busy = False
        """Lasts longer than `task`: through the future's callbacks and the janitor's pass."""
        self.is_listed = False
        self.done = self.failed = 0
        self._alarm = SimpleQueue[None]()  # not a lock: free-threaded builds spin on those
        self._ending: PoolTask | None = None

    def sleep(self, seconds: float | None) -> None:
        try:
            self._alarm.get(True, seconds)
        except Empty:
            return

    def wake(self) -> None:
        if self._alarm.empty():
            self._alarm.put(None)

    def after_fork(self, error: BaseException) -> None:
        for task in filter(None, (self.task, self._ending)):
            task.orphan(error)
        self.task, self.thread, self.is_busy = None, None, False


class Device:
    """Changed under the scheduler's mutex, but for `cache_passes`, which is the janitor's."""

    def __init__(self, name: str, max_bytes: int | None) -> None:
        self.name = name
        self.torch_device = torch.device(name)
        self.type: str = self.torch_device.type
        self.backend: Any = None if self.type == "cpu" else torch.get_device_module(self.type)
        self.max_bytes = max_bytes
        self.workers: list[WorkerRecord] = []
        self.idle: list[WorkerRecord] = []
        self.lanes: list[Lane] = []
        self.own_lane = Lane((self,))
        self.submitted = self.cancelled = self.failed_unstarted = self.bytes_in_flight = self.cache_passes = 0

    @property
    def is_busy(self) -> bool:
        return any(worker.is_busy for worker in self.workers)

    def has_room_for(self, nbytes: int) -> bool:
        """An oversized task fits an empty device, and then leaves room for no other."""
        return self.max_bytes is None or not self.bytes_in_flight or self.bytes_in_flight + nbytes <= self.max_bytes

    def make_current(self) -> None:
        if hasattr(self.backend, "set_device"):
            self.backend.set_device(self.torch_device.index)

    def synchronize(self) -> None:
        """For a device on which workers have no streams."""
        if hasattr(self.backend, "synchronize"):
            self.make_current()  # the task may have switched
            self.backend.synchronize()

    def stats(self) -> DeviceStats:
        return DeviceStats(
            workers=len(self.workers),
            submitted=self.submitted,
            running=sum(worker.task is not None for worker in self.workers),
            done=sum(worker.done for worker in self.workers),
            failed=self.failed_unstarted + sum(worker.failed for worker in self.workers),
            cancelled=self.cancelled,
            bytes_in_flight=self.bytes_in_flight,
            cache_passes=self.cache_passes,
        )


def discover() -> list[str]:
    names = ["cpu"]
    for device_type in dict.fromkeys(["cuda", "xpu", "mps", plug_in_type()]):
        backend: Any = getattr(torch, device_type, None)
        if hasattr(backend, "is_available") and backend.is_available():
            count = backend.device_count() if hasattr(backend, "device_count") else 1
            names += [f"{device_type}:{index}" for index in range(count)]
    return names


def worker_counts(workers: Mapping[Any, int] | None) -> dict[str, int]:
    present = discover()
    if workers is None:
        return dict.fromkeys(present, 1) | {"cpu": min(os.cpu_count() or 1, _MOST_CPU_WORKERS_BY_DEFAULT)}
    if not isinstance(workers, Mapping):
        raise TypeError(f"workers must map devices to counts, as in {{'cpu': 4, 'cuda': 1}}, not {workers!r}")
    if not workers:
        raise ValueError("workers names no device, and a pool needs at least one worker")
    counts = {device: parse_count(count, f"workers[{device!r}]") for device, count in workers.items()}
    return _per_device(counts, present, "this machine")


def byte_limits(max_bytes: Any, names: Collection[str]) -> dict[str, int]:
    if max_bytes is None:
        return {}
    if not isinstance(max_bytes, Mapping):
        return dict.fromkeys(names, parse_size(max_bytes, "max_bytes"))
    limits = {device: parse_size(size, f"max_bytes[{device!r}]") for device, size in max_bytes.items()}
    return _per_device(limits, names, "this pool")


def matching(device: Any, names: Collection[str], where: str) -> list[str]:
    """Return those of `names` that a device, or a type of device, stands for."""
    wanted = _spelled(device)
    found = [name for name in names if wanted in (name, name.partition(":")[0])]
    if not found:
        raise ValueError(f"{where} has no device {wanted!r}; it has {', '.join(names)}")
    return found


def _per_device(settings: Mapping[Any, Value], names: Collection[str], where: str) -> dict[str, Value]:
    """Spread settings over devices. One for `cuda:0` beats one for `cuda`, whichever comes first."""
    values = {}
    for device in sorted(settings, key=lambda device: ":" in _spelled(device)):
        values.update(dict.fromkeys(matching(device, names, where), settings[device]))
    return {name: values[name] for name in names if name in values}


def _spelled(device: Any) -> str:
    if not isinstance(device, str | torch.device):
        raise TypeError(f"a device is a torch.device or a name such as 'cuda:0', not {device!r}")
    name = "".join(str(device).lower().split())
    return "cpu" if name == "cpu:0" else name
