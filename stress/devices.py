"""Choosing the accelerator that a scenario runs on."""

import torch

from ftsafe.stress import simulated_device
from ftsafe.stress.trial import Skipped


def choose_device(requested: str, *, simulated: bool) -> str:
    """Return the device for `--device requested`. `simulated` says whether the simulated one would prove anything."""
    kind, _, index = requested.partition(":")
    if kind == "cpu":
        raise Skipped("needs an accelerator, and --device is cpu")
    if kind != simulated_device.NAME and int(index or 0) < torch.cuda.device_count():
        return f"cuda:{index or 0}"
    if kind == "cuda":
        raise Skipped(f"there is no {requested}")
    if not simulated:
        raise Skipped("needs a CUDA device")
    if not simulated_device.is_supported():
        raise Skipped(f"no CUDA device, and torch {torch.__version__} cannot simulate one")
    return simulated_device.set_up()
