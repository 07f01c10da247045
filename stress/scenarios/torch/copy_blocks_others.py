"""A copy that takes long must not stop other threads or the collector, with the copy gate on or off.

The simulated device's copies are Python, which lets go of the interpreter anyway. So a large copy on the host plays
the part where there is no GPU, through the same kernel.
"""

import gc
import threading
from collections.abc import Callable

import torch

import ftsafe
from ftsafe.stress import Trial

SHIMS = ["torch.device_copies"]


def scenario(trial: Trial) -> None:
    device = trial.device()
    device, slow_copy = (device, _behind_a_kernel) if device.startswith("cuda") else ("cpu", _large)
    gc.collect()
    gc.freeze()
    for _ in ("off", "on"):
        # Ever longer, because on a busy machine a collection can outlast a copy that does not hold it up.
        went_on = any(_collects_during(*slow_copy(device, length)) for length in (1, 2, 4, 8, 8, 8))
        trial.expect(went_on, "a copy froze the other threads")
        with trial.opt_in(lambda: ftsafe.device_lock(device)):
            pass


def _collects_during(copy: Callable[[], object], is_under_way: Callable[[], bool]) -> bool:
    (copier := threading.Thread(target=copy)).start()
    has_collected = False
    while copier.is_alive() and not has_collected:
        has_collected = is_under_way() and gc.collect() >= 0 and is_under_way()
    copier.join()
    return has_collected


def _large(device: str, length: int) -> tuple[Callable[[], object], Callable[[], bool]]:
    target = torch.zeros(length << 25, dtype=torch.float16)
    seen = target.numpy()
    return lambda: target.copy_(torch.ones(1, dtype=torch.float64)), lambda: bool(seen[0] and not seen[-1])


def _behind_a_kernel(device: str, length: int) -> tuple[Callable[[], object], Callable[[], bool]]:
    there, launched, half_way, ended = (
        torch.ones(4, device=device),
        threading.Event(),
        *(torch.cuda.Event() for _ in "ab"),
    )

    def copy() -> None:
        with torch.cuda.device(device):
            for event in (half_way, ended):
                torch.cuda._sleep(length * 200_000_000)
                event.record()
            launched.set()
            there.cpu()

    return copy, lambda: launched.is_set() and half_way.query() and not ended.query()
