"""Other threads copy to a device while one needs it alone. Opt in with device_lock or serial_copies."""

from threading import Thread

import torch

import ftsafe
from ftsafe.stress import Trial

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    device, payload = trial.device(), torch.arange(64)

    with trial.opt_in(lambda: ftsafe.device_lock(device)):
        trial.expect_equal(payload.to(device).cpu(), payload, "the owner's copy is wrong")
        other = trial.interject(lambda: payload.to(device))
        trial.expect(other.is_alive(), "another thread copied inside the block")
    other.join()

    if device.startswith("sim"):  # only this device can count its copies
        others: list[Thread] = []

        def start_another_copy() -> None:
            torch.sim.during_copy = lambda: None
            others.append(trial.interject(lambda: payload.to(device)))

        with trial.opt_in(ftsafe.serial_copies):
            torch.sim.during_copy = start_another_copy
            payload.to(device)
            others[0].join()
        trial.expect(torch.sim.most_copies_at_once == 1, "two copies ran at once")
