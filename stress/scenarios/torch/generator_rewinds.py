"""fork_rng, a compilation or a checkpoint rewinds the shared generators, so another thread gets numbers twice."""

import random
from contextlib import nullcontext
from typing import Any

import torch
import torch._dynamo
from torch.utils.checkpoint import checkpoint

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    drawn: list[Any] = []

    def draw() -> None:
        drawn.extend([int(torch.randint(2**62, ())), random.random()])

    def backend(graph: Any, inputs: object) -> Any:
        trial.interject(draw).join()
        return graph.forward

    def dropout(x: Any) -> Any:
        trial.interject(draw).join()
        return torch.nn.functional.dropout(x, 0.5)

    def expect_no_repeats(after: str) -> None:
        trial.interject(draw).join()
        trial.expect(len(set(drawn)) == len(drawn), f"a bystander got the same numbers again after {after}")
        drawn.clear()

    with trial.beside(nullcontext):  # the other thread is there from the start
        with torch.random.fork_rng(devices=[]):
            trial.interject(draw).join()
        expect_no_repeats("fork_rng")

        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        expect_no_repeats("a compilation")

        for is_reentrant in (True, False):
            x = torch.ones(64, requires_grad=True)
            (y := checkpoint(dropout, x, use_reentrant=is_reentrant)).sum().backward()
            trial.expect_equal(x.grad, y.detach(), "the gradient used another dropout mask than the forward")
            expect_no_repeats("a checkpoint")
