"""`empty_cache()` must not spoil another thread's graph capture, with one GPU in use or with several."""

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import capture_around, gpu
from ftsafe.stress.scenarios._several_devices import use_several

SHIMS = ["torch.device_copies"]


def scenario(trial: Trial) -> None:
    device, backend = gpu(trial)
    for _ in ("one", "several"):
        capture_around(trial, device, backend.empty_cache, capture_error_mode="thread_local")
        use_several(trial)
