"""Sixteen seeded threads initialise weights and sample on the GPU. Opt in with rng."""

from typing import Any

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import gpu, hammer_seeded

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    device, _ = gpu(trial)

    def sample() -> Any:
        table = torch.nn.init.normal_(torch.empty(32, 32, device=device))
        tokens = [torch.randint(32, (1,), device=device)]
        for _ in range(3):
            tokens.append(torch.multinomial(table.index_select(0, tokens[-1]).softmax(-1), 1)[0])
        return torch.cat(tokens).tolist(), torch.randperm(8, device=device).tolist()

    hammer_seeded(trial, device, sample, "a thread sampled other tokens than alone")
