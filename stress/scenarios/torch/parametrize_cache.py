"""One thread's parametrize.cached() makes other threads read stale weights from their own modules."""

import torch
from torch import nn
from torch.nn.utils import parametrize

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    layers = []  # kept, because torch keys its cache by id

    def reads_a_cached_weight() -> bool:
        layers.append(layer := parametrize.register_parametrization(nn.Linear(1, 1), "weight", nn.Tanh()))
        before = layer.weight
        nn.init.constant_(layer.parametrizations.weight.original, 3)
        return bool(torch.equal(layer.weight, before))

    check_switch(trial, parametrize.cached, reads_a_cached_weight, "cached weights")
