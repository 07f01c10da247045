"""Checkpointing replays dropout from the shared generator, so two trainers get wrong gradients. Here, under rng."""

from typing import Any

import torch
import torch._dynamo
from torch.utils.checkpoint import checkpoint

import ftsafe
from ftsafe.stress import Trial

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    draws = iter(range(1, 9))

    def dropout_beside_another_trainer(x: Any) -> Any:
        trial.interject(lambda: torch.rand(next(draws))).join()
        return torch.nn.functional.dropout(x, 0.5)

    for is_reentrant in (True, False):
        x = torch.ones(64, requires_grad=True)
        with trial.opt_in(lambda: ftsafe.rng(trial.seed)):
            y = checkpoint(dropout_beside_another_trainer, x, use_reentrant=is_reentrant)
            y.sum().backward()
        trial.expect_equal(x.grad, y.detach(), "the gradient used another dropout mask than the forward")
