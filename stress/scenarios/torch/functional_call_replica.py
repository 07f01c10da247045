"""A plain module's call runs with the weights of another thread's `functional_call`. Use `per_thread`."""

import torch
from torch import nn

import ftsafe
from ftsafe.stress import Trial
from ftsafe.stress.scenarios._sharing import interrupted

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    shared, one = nn.Linear(1, 1, bias=False), torch.ones(1)
    weight = nn.init.ones_(shared.weight)

    def mine() -> nn.Module:
        return ftsafe.per_thread(shared).get() if trial.shimmed else shared

    def call_with(value: float) -> None:
        result = torch.func.functional_call(mine(), {"weight": torch.full((1, 1), value)}, one)
        trial.expect(result.item() == value, "a call ran with another thread's weights")

    def others() -> None:
        trial.expect(shared(one).item() == 1, "a plain call ran with borrowed weights")
        call_with(3.0)

    with interrupted(trial, mine(), others):
        call_with(2.0)
    trial.expect(shared.weight is weight, "the module lost its Parameter")
