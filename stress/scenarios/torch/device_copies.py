"""empty_cache() in a background thread corrupts host-to-device and device-to-host copies, on several GPUs."""

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._several_devices import use_several


def scenario(trial: Trial) -> None:
    device = use_several(trial)[0]
    backend = torch.get_device_module(device)
    size = 4096 if device.startswith("sim") else 4_000_000
    payloads = [torch.arange(size) + number for number in range(trial.threads + 1)]

    def round_trip(number: int) -> None:
        payload = payloads[number]
        back = payload.to(device, non_blocking=number % 2 == 0).to("cpu")
        trial.expect(back.sum() == payload.sum(), "a copy's checksum is wrong")

    if device.startswith("sim"):  # here the meeting can be forced
        janitors = []

        def send_janitor_once() -> None:
            backend.during_copy = lambda: None
            janitors.append(trial.interject(backend.empty_cache))

        backend.during_copy = send_janitor_once
        round_trip(1)
        janitors[0].join()
        trial.expect(backend.cache_passes == 2, "the cache was not emptied")

    trial.hammer(lambda number: round_trip(number) if number else backend.empty_cache(), threads=trial.threads + 1)
