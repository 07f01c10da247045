"""A real non-CPU torch device, "sim", whose memory is on the host and whose rules are CUDA's.

Tensors reach it through torch's own dispatcher, and `backward()` runs on autograd's device thread. `torch.sim` has
the names of `torch.cuda`, so one program runs on both. A process that has set it up cannot get rid of it.

It gives values, which the stub runtime in tests/cuda cannot. But it runs one of the many schedules that a GPU may
choose, has no cache of memory and is always initialised, so those things are tested on the stub.

backend    `torch.sim`
queues     asynchronous work, and the rules of a capture
streams    Stream and Event
graphs     CUDAGraph and graph
generator  a counter-based generator, which a capture takes over where the installed torch does
memory     allocation, and reuse of a block that another stream still needs
kernels    ops and copies
"""

from functools import cache

from torch.utils import backend_registration

from ftsafe._torch import cuda

NAME = "sim"


def is_supported() -> bool:
    return hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


def set_up(devices: int = 1) -> str:
    """Register the device, before the process's first `backward()`, and return its name.

    `devices=2` adds "sim:1". torch gives it no autograd thread, so it serves copies and forward passes only.
    """
    from ftsafe.stress.simulated_device import backend

    if not 1 <= devices <= len(backend.default_generators):
        raise ValueError(f"one or two devices can be simulated, not {devices!r}")
    backend.visible_devices = max(backend.visible_devices, devices)
    _register()
    return f"{NAME}:0"


@cache
def _register() -> None:
    from ftsafe.stress.simulated_device import backend, kernels

    backend_registration._setup_privateuseone_for_python_backend(NAME, backend)
    kernels.register()
    cuda.simulated[NAME] = backend
