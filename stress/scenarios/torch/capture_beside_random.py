"""Up to torch 2.11, a graph capture takes the default generator, and other threads' random ops raise."""

from typing import Any

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import capture_around, gpu

SHIMS = ["torch.graph_capture"]


def scenario(trial: Trial) -> None:
    device, backend = gpu(trial)
    weights = torch.ones(64, device=device)

    def draws() -> list[Any]:
        backend.manual_seed(trial.seed)
        return [torch.rand_like(weights), torch.dropout(weights, 0.25, True), torch.multinomial(weights, 3)]

    alone = draws()
    capture_around(
        trial,
        device,
        lambda: trial.expect_equal(draws(), alone, "other numbers than alone"),
        capture_error_mode="thread_local",
    )
