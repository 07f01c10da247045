"""Two Module.to calls at once interleave: the model ends half in each dtype, or its storage is freed twice."""

from threading import Thread
from typing import Any

import torch
from torch import nn

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    others: list[Thread] = []

    class Halfway(nn.Module):
        def _apply(self, *args: Any, **kwargs: Any) -> Any:
            if not others:
                others.append(Thread())
                others[0] = trial.interject(lambda: model.to(torch.float16))
            return super()._apply(*args, **kwargs)

    model = nn.Sequential(nn.Linear(2, 2), Halfway(), nn.Linear(2, 2))
    model.to(torch.float64)
    others[0].join()
    trial.expect(len({parameter.dtype for parameter in model.parameters()}) == 1, "the model is half in each dtype")
