"""A worker that waits for the whole device after its task spoils another thread's capture. Use DevicePool."""

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import capture_around, gpu, pool_on

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    device, _ = gpu(trial)
    values = torch.ones(64, device=device)

    with pool_on(trial, device, 1) as pool:

        def run_a_task() -> None:
            trial.expect_equal(pool.submit(values.neg).result().tolist(), [-1] * 64, "a task's result is wrong")

        run_a_task()
        capture_around(trial, device, run_a_task, capture_error_mode="thread_local")
        run_a_task()
