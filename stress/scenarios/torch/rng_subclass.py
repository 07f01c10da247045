"""A seeded request's dropout on a jagged tensor draws from the stream that all threads share. Opt in with rng."""

from typing import Any

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import seeded

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    jagged = torch.nested.nested_tensor([torch.ones(2, 32), torch.ones(3, 32)], layout=torch.jagged)

    def drop() -> Any:
        return torch.nn.functional.dropout(jagged, 0.5).values()

    torch.manual_seed(1)
    owners_alone = drop()
    torch.manual_seed(2)
    bystanders_alone = [torch.rand(4), torch.rand(4)]

    torch.manual_seed(2)
    with trial.beside(lambda: seeded(trial, 1), lambda: trial.expect_equal(drop(), owners_alone, "another mask")):
        drawn = [torch.rand(4)]
    trial.expect_equal([*drawn, torch.rand(4)], bystanders_alone, "a bystander's stream was disturbed")
