"""On a GPU, a checkpoint recomputes with another dropout mask if a thread draws meanwhile. Opt in with rng."""

from typing import Any

import torch
import torch._dynamo
from torch.utils.checkpoint import checkpoint

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import gpu, seeded

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    device, _ = gpu(trial)
    torch.manual_seed(trial.seed)
    alone = torch.dropout(torch.ones(64, device=device), 0.5, True)
    draws = iter(range(1, 9))

    def dropout_beside_another_trainer(x: Any) -> Any:
        trial.together(lambda: [torch.rand(1, device=device) for _ in range(next(draws))])
        return torch.dropout(x, 0.5, True)

    for is_reentrant in (True, False):
        x = torch.ones(64, device=device, requires_grad=True)
        with seeded(trial, trial.seed):
            y = checkpoint(dropout_beside_another_trainer, x, use_reentrant=is_reentrant)
            y.sum().backward()
        trial.expect_equal(y.detach(), alone, "the forward used another dropout mask than alone")
        trial.expect_equal(x.grad, y.detach(), "the gradient used another dropout mask than the forward")
