"""Two threads' Accelerators share one accumulation state, and nothing says so. The shim warns."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate import Accelerator

from ftsafe.stress import Trial


@contextmanager
def training_step() -> Iterator[None]:
    with Accelerator(cpu=True, gradient_accumulation_steps=2).accumulate():
        yield


def scenario(trial: Trial) -> None:
    with trial.beside(training_step), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with training_step():
                pass
    advice = [warning for warning in caught if "accelerator_scope" in str(warning.message)]
    trial.expect(len(advice) == 1, "the shared state went unreported")
