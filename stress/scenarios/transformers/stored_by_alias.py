"""A model of the program's own computes into a buffer through a local name, and another call overwrites it."""

from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._sharing import interrupted

SHIMS = ["transformers.shared_model"]


def _square_into(values: Any, result: Any) -> None:
    torch.mul(values, values, out=result)


class Squaring(PreTrainedModel):
    config_class = PretrainedConfig

    def __init__(self) -> None:
        super().__init__(PretrainedConfig())
        self.layer = torch.nn.Identity()
        self.register_buffer("scratch", torch.zeros(2))

    def forward(self, values: Any) -> Any:
        _square_into(values, self.scratch[:])
        return self.layer(values) + self.scratch


def scenario(trial: Trial) -> None:
    model = Squaring()

    def request(value: int) -> None:
        got = model(torch.full((2,), float(value))).tolist()
        trial.expect_equal(got, [float(value + value**2)] * 2, "a call read what another had computed")

    with interrupted(trial, model.layer, lambda: request(3)):
        request(2)
