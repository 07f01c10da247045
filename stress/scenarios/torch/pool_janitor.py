"""A worker that empties the device cache between its tasks corrupts another worker's copy, on several GPUs."""

import threading
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import torch

import ftsafe
from ftsafe.stress.scenarios._several_devices import use_several
from ftsafe.stress.trial import PATIENCE, Trial

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    workers = dict.fromkeys(use_several(trial), 2)
    device = next(iter(workers))
    backend = torch.get_device_module(device)
    source = torch.arange(1.0, 1 << 16)
    pool: Executor = ftsafe.DevicePool(workers, empty_cache_every=1) if trial.shimmed else ThreadPoolExecutor(2)

    def submit(task: Any) -> Any:
        if trial.shimmed:
            return pool.submit(task)
        return pool.submit(lambda: (task(), backend.empty_cache()))

    def copy() -> None:
        trial.expect_equal(source.to(device).cpu(), source, "empty_cache corrupted a copy in flight")

    copying, swept = threading.Event(), threading.Event()

    def stall() -> None:
        copying.set()
        swept.wait(PATIENCE)

    with pool:
        if hasattr(backend, "during_copy"):
            backend.during_copy = stall
            slow_copy = submit(copy)
            copying.wait()
            submit(int).result()
            swept.wait(PATIENCE / 5 if trial.shimmed else 0)  # the pool's pass comes just after the future completes
            swept.set()
            slow_copy.result()
        for _ in trial.rounds():
            for future in [submit(copy) for _ in range(8)]:
                future.result()
    if isinstance(pool, ftsafe.DevicePool):
        trial.expect(pool.stats()[device].cache_passes, "the janitor never emptied the cache")
