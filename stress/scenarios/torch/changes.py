"""New weights, another dtype or another mode land between two layers of another thread's call."""

import copy
from functools import partial

import torch
from torch import nn

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._sharing import interrupted


def scenario(trial: Trial) -> None:
    original, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Dropout(1.0)).eval(), torch.ones(8)
    zeros = {name: torch.zeros_like(weight) for name, weight in original.state_dict().items()}
    for name, arguments in {"load_state_dict": [zeros], "train": [], "to": [torch.float64]}.items():
        model = copy.deepcopy(original)
        with interrupted(trial, model[1], partial(getattr(model, name), *arguments)):
            trial.attempt(lambda: trial.expect_equal(model(x), original(x), f"{name}() landed in a call"))  # noqa: B023
        after = model(x.to(model[0].weight.dtype))
        trial.expect(after.dtype is torch.float64 or not after.any(), f"{name}() never happened")
