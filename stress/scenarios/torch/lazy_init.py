"""Two threads that make a lazy module's first call both initialise it."""

from threading import Thread

import torch

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    outputs: list[object] = []
    others: list[Thread] = []

    class Layer(torch.nn.LazyLinear):
        def reset_parameters(self) -> None:
            if not self.has_uninitialized_params() and self.in_features and not others:
                self.weight.data.fill_(torch.nan)  # what memory that is not yet initialised may hold
                others.append(trial.interject(call))
            super().reset_parameters()

    def call() -> None:
        outputs.append(layer(torch.ones(4)))

    layer = Layer(4)
    trial.attempt(call)
    others[0].join()
    trial.expect_equal(outputs, [layer(torch.ones(4))] * 2, "a call used other weights than the module kept")
