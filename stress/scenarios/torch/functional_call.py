"""Two `functional_call` calls on one module run with each other's weights, and the last to end leaves its in."""

import torch
from torch import nn

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._sharing import interrupted


def scenario(trial: Trial) -> None:
    shared, one = nn.Linear(1, 1), torch.ones(1)
    nn.init.ones_(shared.weight), nn.init.zeros_(shared.bias)

    def call_with(name: str, want: float) -> None:
        result = torch.func.functional_call(shared, {name: torch.full_like(getattr(shared, name), 5)}, one)
        trial.expect(result.item() == want, "a call ran with another thread's weights")

    with interrupted(trial, shared, lambda: call_with("bias", 6)):
        call_with("weight", 5)
    trial.expect(shared(one).item() == 1, "the module kept borrowed weights")
