"""The work behind each stream, and what CUDA forbids while a stream is being captured.

Work for an idle queue runs at once on the launching thread, which is one of the schedules that a GPU may choose.
Only work behind `_sleep`, `enqueue` or an unfinished event is left to a thread of the queue's own.
"""

import threading
from _thread import get_ident, start_new_thread
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

import torch

Job = Callable[[], object]

DEVICES = 2
STREAMS_PER_PRIORITY = 32


@dataclass(eq=False)
class Capture:
    mode: str
    device: int
    thread: int = field(default_factory=get_ident)
    jobs: list[Job] = field(default_factory=list)
    is_spoiled: bool = False

    def spoil(self, why: str = "operation not permitted when stream is capturing") -> NoReturn:
        self.is_spoiled = True
        raise RuntimeError(f"CUDA error: {why}")

    def check(self) -> None:
        if self.is_spoiled:
            self.spoil("operation failed due to a previous error during capture")


captures: set[Capture] = set()
faults: list[Exception] = []
"""What queued work has raised. As after a device-side assert, every later wait raises too."""


class Queue:
    def __init__(self, device: int, number: int) -> None:
        self.device = device
        self.number = number
        self.capture: Capture | None = None
        self._jobs: deque[Job] = deque()
        self._lock = threading.RLock()

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    @property
    def defers(self) -> bool:
        return self.is_busy or self.capture is not None

    def launch(self, job: Job) -> None:
        if self.defers:
            self.enqueue(job)
        else:
            job()

    def enqueue(self, job: Job) -> None:
        if (capture := self.capture) is not None:
            capture.check()
            capture.jobs.append(job)
        else:
            self._append(job)

    def marker(self) -> threading.Event:
        """Return an event that is set once the work queued so far has run."""
        reached = threading.Event()
        if self.is_busy:
            self._append(reached.set)
        else:
            reached.set()
        return reached

    def synchronize(self) -> None:
        self.check_host_access()
        wait_for(self.marker())

    def check_host_access(self) -> None:
        if (capture := self.capture) is not None:
            capture.spoil()
        check_unsafe_call()

    def _append(self, job: Job) -> None:
        with self._lock:
            self._jobs.append(job)
            if len(self._jobs) == 1:
                start_new_thread(self._drain, ())  # not a Thread: hardware is no part of anyone's request

    def _drain(self) -> None:
        with torch.inference_mode():  # which may write to tensors of either kind
            while True:
                try:
                    self._jobs[0]()
                except Exception as error:
                    faults.append(error)
                with self._lock:
                    self._jobs.popleft()
                    if not self._jobs:
                        return


QUEUES = [[Queue(device, number) for number in range(1 + 2 * STREAMS_PER_PRIORITY)] for device in range(DEVICES)]
"""By device and stream id. The first is the default stream's."""


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.queues = [queues[0] for queues in QUEUES]
        self.backward_pass = -1


this_thread = _ThisThread()


def wait_for(marker: threading.Event) -> None:
    marker.wait()
    if faults:
        raise RuntimeError("CUDA error: device-side assert triggered") from faults[0]


def check_unsafe_call() -> None:
    """For calls such as cudaMalloc and cudaStreamSynchronize: a capture forbids them to its thread, or to all."""
    for capture in captures.copy():
        if capture.mode == "global" or (capture.mode == "thread_local" and capture.thread == get_ident()):
            capture.spoil()


def synchronize_device(device: int) -> None:
    for capture in captures.copy():
        if capture.device == device:
            capture.spoil()
    for marker in [queue.marker() for queue in QUEUES[device] if queue.is_busy or not queue.number]:
        wait_for(marker)
