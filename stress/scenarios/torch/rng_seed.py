"""Seeded requests draw from one stream, and rewind it under bystanders. Opt in with rng."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

import ftsafe
from ftsafe.stress import Trial

SHIMS: list[str] = []


@contextmanager
def forked_and_seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def scenario(trial: Trial) -> None:
    seeded = ftsafe.rng if trial.shimmed else forked_and_seeded

    def expect_stream(seed: int, fault: str) -> None:
        trial.expect_equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(seed)), fault)

    torch.manual_seed(trial.seed + 3)
    with trial.beside(lambda: seeded(1), lambda: expect_stream(1, "a seeded request got other numbers")):
        expect_stream(trial.seed + 3, "a bystander's stream was disturbed")
    trial.crossed(
        lambda: seeded(1),
        lambda: seeded(2),
        lambda: expect_stream(1, "a seeded request got other numbers"),
        lambda: expect_stream(2, "a seeded request got other numbers"),
    )
