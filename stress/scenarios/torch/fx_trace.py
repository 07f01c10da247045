"""While one thread traces with fx, other threads' forwards fail or land in its graph."""

from threading import Thread
from typing import Any

import torch
from torch import nn

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    x, served, others = torch.ones(2), nn.Sequential(nn.Linear(2, 2)), list[Thread]()
    answer, call = served(x), nn.Module.__call__

    def serve() -> None:
        trial.expect_equal(served(x), answer, "a bystander's forward is wrong")

    def trace(model: Any) -> None:
        steps = [node.op for node in torch.fx.symbolic_trace(model).graph.nodes]
        trial.expect_equal(steps, ["placeholder", "call_module", "output"], "the graph is wrong")

    class Slow(nn.Sequential):
        def forward(self, value: Any) -> Any:
            others.extend(map(trial.interject, (serve, lambda: trace(served))))
            return super().forward(value)

    trace(Slow(nn.Linear(2, 2)))
    for other in others:
        other.join()
    trial.expect(nn.Module.__call__ is call, "Module.__call__ was left patched")
