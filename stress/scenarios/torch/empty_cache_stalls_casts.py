"""`empty_cache()` must not make other threads' casts wait for a long kernel, with one GPU in use or with several."""

import threading

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gpu import gpu, long_kernel
from ftsafe.stress.scenarios._several_devices import use_several
from ftsafe.stress.trial import PATIENCE

SHIMS = ["torch.device_copies"]


def scenario(trial: Trial) -> None:
    device, backend = gpu(trial)
    values, busy = torch.ones(64, device=device), backend.Stream()
    for _ in ("one", "several"):
        long_kernel(backend)()  # a kernel's first launch loads it, which may wait for the device
        values.half()
        backend.synchronize()
        backend.empty_cache()  # with something to free, the allocator itself would wait for the device
        with backend.stream(busy):
            end_kernel, ended = long_kernel(backend), busy.record_event()
        (emptier := threading.Thread(target=backend.empty_cache)).start()
        emptier.join(PATIENCE / 10)
        values.half()
        trial.expect(not ended.query(), "a cast waited for another stream's kernel")
        end_kernel()
        emptier.join()
        use_several(trial)
