"""Sixteen seeded threads take training steps through checkpointed dropout on the GPU. Opt in with rng."""

from typing import Any

import torch
import torch._dynamo
from torch import nn
from torch.utils.checkpoint import checkpoint

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import gpu, hammer_seeded

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    device, _ = gpu(trial)

    def train() -> Any:
        model = nn.Sequential(nn.Linear(16, 16, bias=False, device=device), nn.Dropout(0.5), nn.Tanh())
        weight = next(model.parameters())
        for is_reentrant in (True, False):
            batch = torch.randn(8, 16, device=device, requires_grad=True)
            checkpoint(model, batch, use_reentrant=is_reentrant).square().sum().backward()
            weight.detach().sub_(weight.grad, alpha=0.1)
            weight.grad = None
        return weight.detach().cpu()

    hammer_seeded(trial, device, train, "a thread trained other weights than alone")
