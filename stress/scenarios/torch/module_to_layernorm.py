"""`Module.to` replaces a LayerNorm's weights under a call that is using them. `exclusive` waits for the call."""

import threading

import torch
from torch import nn

import ftsafe
from ftsafe.stress import Trial
from ftsafe.stress.trial import PATIENCE

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    norm, values = nn.LayerNorm(1024).requires_grad_(False), torch.randn(64, 1024)
    alone = norm(values)
    in_flight, moved, has_read = threading.Event(), threading.Event(), threading.Event()

    def read() -> None:
        try:
            trial.expect_equal(norm(values), alone, "a call read weights that were being replaced")
        finally:
            has_read.set()

    def move() -> None:
        in_flight.wait()
        with trial.opt_in(lambda: ftsafe.exclusive(norm)):
            norm.to(torch.float64)
            moved.set()
            has_read.wait(PATIENCE)
            norm.to(torch.float32)

    def stay_in_flight(*_: object) -> None:
        in_flight.set()
        moved.wait(PATIENCE)

    # First a call that began before anyone had asked for the module, and then calls at any moment.
    with norm.register_forward_pre_hook(stay_in_flight):
        trial.together(read, move)
    if not trial.faults:  # unprotected, this reads freed memory
        trial.hammer(lambda number: read() if number else move())
