"""`empty_cache` harms a copy only where a process uses several GPUs, and only there is the copy gate on."""

import torch

from ftsafe.stress import Trial, simulated_device


def use_several(trial: Trial) -> list[str]:
    """Put memory on two devices, where there are two, and return them. The first is the trial's own."""
    first = torch.device(trial.device())
    if first.type == simulated_device.NAME:
        simulated_device.set_up(devices=2)
    backend = torch.get_device_module(first)
    count = backend.device_count()
    devices = [f"{first.type}:{(first.index + step) % count}" for step in range(min(count, 2))]
    _kept.extend(torch.zeros(1, device=device) for device in devices)
    backend.empty_cache()
    return devices


_kept: list[torch.Tensor] = []
