"""A task that is submitted from a side stream reads its input before that has been written. Use DevicePool."""

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import gpu, long_kernel, pool_on

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    device, backend = gpu(trial)
    values = torch.zeros(64, device=device)

    def total() -> float:
        return float(values.sum().item())

    with pool_on(trial, device, 1, warmup=lambda: (backend._sleep(1), values.fill_(0), total())) as pool:
        with backend.stream(backend.Stream()):
            long_kernel(backend)
            values.fill_(2)
            reading = pool.submit(total)
        trial.expect(reading.result() == 128, "a task read its input before the submitter's stream had written it")
