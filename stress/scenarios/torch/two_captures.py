"""A second graph capture synchronizes the device and begins on the same stream, in the middle of the first."""

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import capture_around, gpu

SHIMS = ["torch.graph_capture"]


def scenario(trial: Trial) -> None:
    device, _ = gpu(trial)
    capture_around(trial, device, lambda: capture_around(trial, device, lambda: None))
