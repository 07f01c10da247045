"""Sixteen threads copy in, cast and copy out, half of them on streams of their own, and some empty the cache."""

from typing import Any

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import gpu, hammer_against_serial

SHIMS = ["torch.device_copies"]


def scenario(trial: Trial) -> None:
    device, backend = gpu(trial)
    source = torch.arange(1 << (18 if backend is torch.cuda else 10), dtype=torch.float32)
    # The simulated device spoils any copy that empty_cache meets, as it takes two real GPUs to do.
    empties = backend is torch.cuda

    def round_trip(number: int) -> Any:
        with backend.stream(backend.Stream() if number % 2 else None):
            back = (source + number).to(device, non_blocking=number % 4 < 2).double().cpu()
        if empties and not number % 5:
            backend.empty_cache()
        return back

    hammer_against_serial(trial, device, round_trip, "a copy differs from one that was made alone")
