"""Copies between two GPUs, the first ones included, beside empty_cache()."""

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._several_devices import use_several

SHIMS = ["torch.device_copies"]


def scenario(trial: Trial) -> None:
    devices = use_several(trial)
    if len(devices) < 2:
        trial.skip("needs two CUDA devices")
    backend = torch.get_device_module(devices[0])
    payload = torch.arange(4_000_000 if backend is torch.cuda else 4096)

    def copy_across(number: int) -> None:
        there = payload.to(devices[number % 2]).to(devices[1 - number % 2])
        trial.expect(there.cpu().sum() == payload.sum(), "a peer copy's checksum is wrong")

    trial.hammer(lambda number: copy_across(number) if number else backend.empty_cache(), threads=trial.threads + 1)
