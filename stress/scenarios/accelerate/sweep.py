"""Threads that train with their own precision, accumulation and seed get other weights than alone.

Opt in with accelerator_scope and rng.
"""

from contextlib import suppress
from threading import Barrier, BrokenBarrierError
from typing import Any

import torch
import torch._dynamo
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.data import DataLoader

import ftsafe
from ftsafe.stress import Trial

SHIMS: list[str] = []
SWEEPS = [
    [("no", 4, 0), ("no", 4, 0)],
    [("no", 2, 0), ("no", 8, 1)],
    [("no", 2, 0), ("bf16", 8, 1)],
]


def train(run: tuple[str, int, int], in_step: Barrier) -> Any:
    precision, accumulation, seed = run
    accelerator = Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=accumulation)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    batches = DataLoader(torch.randn(32, 4), batch_size=2, shuffle=True)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), batches)
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            with suppress(BrokenBarrierError):
                in_step.wait()
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def forget_state() -> None:
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def scenario(trial: Trial) -> None:
    def alone(run: Any) -> Any:
        forget_state()
        return train(run, Barrier(1))

    def job(run: Any, want: Any, in_step: Barrier) -> Any:
        def train_and_compare() -> None:
            try:
                with trial.opt_in(ftsafe.accelerator_scope), trial.opt_in(lambda: ftsafe.rng(0)):
                    trial.expect_equal(train(run, in_step), want, "other weights than alone")
            finally:
                in_step.abort()

        return train_and_compare

    for sweep in SWEEPS:
        in_step = Barrier(len(sweep))
        jobs = [job(run, alone(run), in_step) for run in sweep]
        forget_state()
        trial.together(*jobs)
