"""Overlapping jit.trace calls share one map of submodules, so one of them loses its module structure."""

from collections.abc import Callable
from threading import Event
from typing import Any

import torch
from torch import nn

from ftsafe.stress import Trial
from ftsafe.stress.trial import PATIENCE


class Model(nn.Module):
    def __init__(self, pause: Callable[[], object]) -> None:
        super().__init__()
        self.pause, self.linear = [pause], nn.Linear(2, 2)

    def forward(self, x: Any) -> Any:
        self.pause[0]()
        return self.linear(x)


def scenario(trial: Trial) -> None:
    if not hasattr(torch.jit, "trace"):
        trial.skip("this torch has no TorchScript")
    first_in, second_in, first_out = Event(), Event(), Event()

    def trace(meanwhile: Callable[[], object]) -> None:
        traced = torch.jit.trace(Model(meanwhile), torch.ones(2), check_trace=False)
        trial.expect("linear).forward" in traced.code, "a submodule was not recorded as one")

    def pause(arrived: Event, awaited: Event, patience: float | None = None) -> None:
        arrived.set()
        awaited.wait(patience)

    def first() -> None:
        trial.attempt(lambda: trace(lambda: pause(first_in, second_in, PATIENCE)))
        first_out.set()

    def second() -> None:
        first_in.wait()
        trace(lambda: pause(second_in, first_out))

    trial.together(first, second)
