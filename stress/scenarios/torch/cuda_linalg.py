"""Threads that make the first CUDA linalg call together raise 'lazy wrapper should be called at most once'."""

import torch

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    matrix = 2 * torch.eye(4, device=trial.device(simulated=False))

    def invert(_: int) -> None:
        trial.expect_equal(torch.linalg.inv(matrix).cpu(), torch.eye(4) / 2, "the inverse is wrong")

    trial.hammer(invert)
