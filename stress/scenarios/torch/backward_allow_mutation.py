"""The hook that unpacks a saved tensor must see its caller's `allow_mutation_on_saved_tensors()`."""

from typing import Any

import torch

from ftsafe.stress import Trial

SHIMS = ["torch.checkpoint_flags"]


def scenario(trial: Trial) -> None:
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, values: Any) -> Any:
            context.save_for_backward(values)
            return values.clone()

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            # Checked here: an error that reaches the engine would abort a process with a simulated device.
            trial.attempt(lambda: trial.expect_equal(context.saved_tensors[0].tolist(), [3, 3], "it was mutated"))
            return gradient

    for device in ("cpu", trial.device()):
        leaf = torch.full((2,), 3.0).to(device).requires_grad_()
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            total = Saving.apply(saved := leaf.clone()).sum()
            saved.neg_()
            total.backward()
