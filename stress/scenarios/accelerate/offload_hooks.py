"""One call of an offloaded model drops the weights that another call has just loaded."""

import torch
from accelerate import cpu_offload, disk_offload
from torch import nn

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._sharing import interrupted


class Scaled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.activation = nn.ReLU()
        self.scale = nn.Parameter(torch.arange(4.0))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.activation(values) * self.scale


def scenario(trial: Trial) -> None:
    cpu = torch.device("cpu")
    _call_twice(trial, cpu_offload(nn.Sequential(Scaled()), cpu))
    _call_twice(trial, disk_offload(nn.Sequential(Scaled()), trial.folder, cpu))


def _call_twice(trial: Trial, model: nn.Sequential) -> None:
    def call() -> None:
        trial.expect_equal(model(torch.ones(4)), torch.arange(4.0), "a call ran without its weights")

    with interrupted(trial, model[0].activation, call):
        trial.attempt(call)
