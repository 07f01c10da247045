"""Adding or removing a hook while another thread runs the module raises, or crashes the process."""

import torch

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    module, x = torch.nn.Identity(), torch.ones(1)
    module.register_forward_hook(lambda module, args, output: output + 1)

    def run() -> None:
        trial.expect_equal(module(x), x + 1, "the permanent hook was skipped")

    # Forced: a hook that takes kwargs is removed after the forward has listed it, and before it is called.
    second = module.register_forward_pre_hook(lambda module, args, kwargs: None, with_kwargs=True)
    first = module.register_forward_pre_hook(lambda *_: trial.interject(second.remove).join(), prepend=True)
    trial.attempt(run)
    first.remove()

    trial.hammer(lambda number: module.register_forward_hook(lambda *_: None).remove() if number % 2 else run())
