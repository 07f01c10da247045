"""`torch.sim.Stream` and `torch.sim.Event`, and which device and stream are a thread's current ones."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Self

import torch

from ftsafe.stress.simulated_device.queues import (
    QUEUES,
    STREAMS_PER_PRIORITY,
    Capture,
    Queue,
    check_unsafe_call,
    this_thread,
    wait_for,
)

_DEVICE_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1)
_handed_out = [(count(), count()) for _ in QUEUES]


class Stream(torch.Stream):
    """As on CUDA, new streams come in turn from a fixed pool for each priority, so the 33rd is the first again."""

    queue: Queue
    _outer: list["Stream"]

    def __new__(cls, device: Any = None, priority: int = 0, *, queue: Queue | None = None) -> Self:
        if queue is None:
            index, is_urgent = index_of(device), priority < 0
            turn = next(_handed_out[index][is_urgent]) % STREAMS_PER_PRIORITY
            queue = QUEUES[index][1 + is_urgent * STREAMS_PER_PRIORITY + turn]
        stream: Self = super().__new__(cls, stream_id=queue.number, device_index=queue.device, device_type=_DEVICE_TYPE)
        stream.queue, stream._outer = queue, []
        return stream

    @property
    def cuda_stream(self) -> Queue:
        """The raw handle."""
        return self.queue

    def __hash__(self) -> int:
        return hash(self.cuda_stream)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.queue is other.queue

    def query(self) -> bool:
        self.queue.check_host_access()
        return not self.queue.is_busy

    def synchronize(self) -> None:
        self.queue.synchronize()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def __enter__(self) -> Self:
        self._outer.append(current_stream())
        _switch_to(self)  # not through `set_stream`: torch does this one in C++
        return self

    def __exit__(self, *exc_info: Any) -> None:
        if hasattr(torch.Stream, "__exit__"):  # which torch's own streams inherit. For a CPU stream it does nothing.
            torch.Stream.__exit__(torch.Stream("cpu"), *exc_info)
        _switch_to(self._outer.pop())


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._marker = threading.Event()
        self._marker.set()
        self._capture: Capture | None = None

    def record(self, stream: Stream | None = None) -> None:
        queue = (stream or current_stream()).queue
        self._capture, self._marker = queue.capture, queue.marker()

    def wait(self, stream: Stream | None = None) -> None:
        queue = (stream or current_stream()).queue
        if self._capture is not None:
            queue.capture = self._capture  # a stream that waits for captured work is captured too
        elif not self._marker.is_set():
            queue.enqueue(self._marker.wait)

    def query(self) -> bool:
        self._check_host_access()
        return self._marker.is_set()

    def synchronize(self) -> None:
        self._check_host_access()
        wait_for(self._marker)

    def _check_host_access(self) -> None:
        if self._capture is not None:
            self._capture.spoil("operation not permitted on an event last recorded in a capturing stream")
        check_unsafe_call()


def index_of(device: Any) -> int:
    index: int | None = device if device is None or isinstance(device, int) else torch.device(device).index
    return this_thread.device if index is None else index


def current_device() -> int:
    return this_thread.device


def set_device(device: Any) -> None:
    this_thread.device = index_of(device)


@contextmanager
def device(device: Any) -> Iterator[None]:
    before = this_thread.device
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


def current_stream(device: Any = None) -> Stream:
    return Stream(queue=this_thread.queues[index_of(device)])


def default_stream(device: Any = None) -> Stream:
    return Stream(queue=QUEUES[index_of(device)][0])


def set_stream(stream: Stream) -> None:
    _switch_to(stream)


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    here, there = current_stream(), current_stream(stream.queue.device)
    set_stream(stream)
    try:
        yield
    finally:
        if there != here:
            set_stream(there)
        set_stream(here)


def is_current_stream_capturing() -> bool:
    return this_thread.queues[this_thread.device].capture is not None


def _switch_to(stream: Stream) -> None:
    this_thread.device = stream.queue.device
    this_thread.queues[stream.queue.device] = stream.queue
