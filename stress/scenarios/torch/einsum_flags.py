"""Every thread gets the strategy of an opt_einsum.flags block. It is set as if opt_einsum were installed."""

from functools import partial

import torch

from ftsafe.stress import Trial

SHIMS = ["torch.backend_flags"]


def scenario(trial: Trial) -> None:
    einsum = torch.backends.opt_einsum
    einsum.m.is_available, einsum.m.enabled, einsum.m.strategy = lambda: True, True, "auto"

    def expect(strategy: str, fault: str = "a block got another thread's strategy") -> None:
        trial.expect(einsum.strategy == strategy, fault)

    greedy, optimal = (partial(einsum.flags, enabled=True, strategy=name) for name in ("greedy", "optimal"))
    with trial.beside(greedy, partial(expect, "greedy")):
        expect("auto", "a bystander got a block's strategy")
    trial.crossed(greedy, optimal, partial(expect, "greedy"), partial(expect, "optimal"))
    expect("auto", "a strategy was left changed")
