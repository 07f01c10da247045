"""The first copies between two GPUs, beside other copies and empty_cache()."""

import torch

from ftsafe.stress import Trial

SHIMS = ["torch.device_copies"]


def scenario(trial: Trial) -> None:
    trial.device(simulated=False)
    count = torch.cuda.device_count()
    if count < 2:
        trial.skip("needs two CUDA devices")
    payload = torch.arange(4_000_000)

    def copy_across(number: int) -> None:
        there = payload.to(f"cuda:{number % count}").to(f"cuda:{(number + 1) % count}")
        trial.expect(there.sum().item() == payload.sum().item(), "a peer copy's checksum is wrong")

    trial.hammer(lambda number: copy_across(number) if number else torch.cuda.empty_cache(), threads=trial.threads + 1)
