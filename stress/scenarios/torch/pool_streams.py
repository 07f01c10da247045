"""Workers that share a stream, or wait for the whole device, hold a short task behind a long one. Use DevicePool."""

from queue import SimpleQueue
from threading import Event
from typing import Any

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import gpu, long_kernel, pool_on

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    device, backend = gpu(trial)
    values, kernel_ended = torch.ones(64, device=device), backend.Event()
    launched: SimpleQueue[Any] = SimpleQueue()
    short_began = Event()

    def total() -> Any:
        return (values + values).sum().item()

    def short() -> Any:
        short_began.set()
        return total()

    def long() -> None:
        end_it = long_kernel(backend)
        kernel_ended.record()
        launched.put(end_it)
        short_began.wait()  # so that the short task has the other worker

    total()  # torch up to 2.12 fails if two threads at once make an op's first call of the simulated device
    with pool_on(trial, device, 2, warmup=lambda: (backend._sleep(1), total())) as pool:
        slow = pool.submit(long)
        end_it = launched.get()
        trial.expect(pool.submit(short).result() == 128, "the short task's result is wrong")
        trial.expect(not kernel_ended.query(), "a short task waited for another worker's kernel")
        trial.expect(not slow.done() or kernel_ended.query(), "a future completed before its kernel")
        end_it()
