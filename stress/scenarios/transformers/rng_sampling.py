"""Seeded requests that sample on a GPU draw from one generator, and move it for bystanders. Opt in with rng."""

from typing import Any

import torch

from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_llama, token_ids
from ftsafe.stress.scenarios._gpu import gpu, seeded

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    device, backend = gpu(trial)
    model, prompt = tiny_llama(num_hidden_layers=1).to(device), token_ids(trial.seed).to(device)

    def sample() -> Any:
        return model.generate(prompt, do_sample=True, temperature=5.0, max_new_tokens=4).tolist()

    alone = {}
    for seed in (1, 2):
        torch.manual_seed(seed)
        alone[seed] = sample()
    shared = backend.get_rng_state()
    trial.crossed(
        lambda: seeded(trial, 1),
        lambda: seeded(trial, 2),
        lambda: trial.expect_equal(sample(), alone[1], "a seeded request got other tokens than alone"),
        lambda: trial.expect_equal(sample(), alone[2], "a seeded request got other tokens than alone"),
    )
    trial.expect_equal(backend.get_rng_state(), shared, "the shared generator moved")
