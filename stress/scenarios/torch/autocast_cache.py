"""Under autocast a thread is handed another thread's cast of a weight: stale, detached or of another dtype."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    layer, x = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1)

    @contextmanager
    def evaluating() -> Iterator[None]:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            layer(x)
            yield

    def train(dtype: torch.dtype) -> None:
        torch.nn.init.constant_(layer.weight, 7)
        with torch.autocast("cpu", dtype):
            y = layer(x)
        trial.expect(y.item() == 7, "the forward used a stale weight")
        trial.expect(y.requires_grad, "the forward lost its gradient")

    def owner_view() -> None:
        trial.expect(torch.is_autocast_cache_enabled(), "the first thread lost the cache")

    with trial.beside(evaluating, owner_view):
        train(torch.bfloat16)
    with trial.beside(evaluating, owner_view):
        train(torch.float16)
