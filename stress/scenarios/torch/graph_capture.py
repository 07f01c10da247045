"""A graph capture makes another thread's allocations, reads and waits raise, and they spoil the capture."""

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import capture_around, gpu


def scenario(trial: Trial) -> None:
    device, backend = gpu(trial)
    values = torch.arange(8.0).to(device)
    values.sum().item()

    def ordinary_work() -> None:
        trial.attempt(lambda: torch.empty(64 << 20, dtype=torch.uint8, device=device))
        trial.attempt(lambda: trial.expect(values.sum().item() == 28, "a sum is wrong"))
        trial.attempt(lambda: trial.expect_equal(values.cpu(), torch.arange(8.0), "a copy is wrong"))
        trial.attempt(backend.current_stream().synchronize)
        trial.attempt(backend.empty_cache)
        trial.attempt(backend.synchronize)

    capture_around(trial, device, ordinary_work)
