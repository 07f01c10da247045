"""A plain module keeps a table on itself, in `forward` or for the whole of a method, and another thread replaces it."""

from typing import Any

import torch
from torch import nn

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._sharing import interrupted


class Scaled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Identity()

    def forward(self, x: Any) -> Any:
        self.scale = x
        return self.layer(x) * self.scale

    def sample(self, x: Any) -> Any:
        self.total = x
        for _ in range(2):
            self.total = self.layer(x) + self.total
        return self.total


def scenario(trial: Trial) -> None:
    mine, theirs = torch.tensor(2.0), torch.tensor(3.0)
    for name in ("__call__", "sample"):
        call, alone = getattr(model := Scaled(), name), getattr(Scaled(), name)

        def other(call: Any = call, alone: Any = alone) -> None:
            trial.expect_equal(call(theirs), alone(theirs), "the second call used the first one's state")

        with interrupted(trial, model.layer, other):
            trial.expect_equal(call(mine), alone(mine), "the first call used the second one's state")
