"""Overlapping profiles share one session, so they lose their events or crash the process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    @contextmanager
    def profiled(operation: str) -> Iterator[None]:
        with profile(activities=[ProfilerActivity.CPU]) as session:
            getattr(torch, operation)(torch.ones(3))
            yield
        session.export_chrome_trace(str(trace := trial.folder / f"{operation}.json"))
        trial.expect(f"aten::{operation}" in trace.read_text(), "a profile lost its events")

    with profiled("tan"):
        pass
    trial.crossed(partial(profiled, "sin"), partial(profiled, "cos"))
