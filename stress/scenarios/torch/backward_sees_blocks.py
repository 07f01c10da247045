"""A checkpoint that autograd's device thread recomputes must see its caller's `parametrize.cached()`."""

from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from ftsafe.stress import Trial

SHIMS = ["torch.parametrize_cache"]


def scenario(trial: Trial) -> None:
    device = trial.device()
    torch.manual_seed(trial.seed)
    layer, inputs = torch.nn.Linear(4, 4, bias=False).to(device), torch.randn(4, 4).to(device).requires_grad_()
    parametrize.register_parametrization(layer, "weight", torch.nn.Sigmoid())

    def gradients(is_checkpointed: bool) -> Any:
        with parametrize.cached():
            hidden = layer(inputs)
            output = checkpoint(layer, hidden, use_reentrant=False) if is_checkpointed else layer(hidden)
            return [each.cpu() for each in torch.autograd.grad(output.sum(), [inputs, *layer.parameters()])]

    trial.expect_equal(gradients(True), gradients(False), "the checkpoint changed the gradients")
