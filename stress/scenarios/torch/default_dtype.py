"""Saving, setting and restoring the default dtype affects every thread. Opt in with default_dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

import ftsafe
from ftsafe.stress import Trial
from ftsafe.stress.scenarios._switches import check_switch

SHIMS: list[str] = []


@contextmanager
def save_and_restore(dtype: Any) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(before)


def scenario(trial: Trial) -> None:
    block = ftsafe.default_dtype if trial.shimmed else save_and_restore
    check_switch(trial, lambda: block(torch.float64), lambda: torch.empty(1).dtype == torch.float64, "float64 tensors")
