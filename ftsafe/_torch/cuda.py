"""Facts about CUDA, and about devices that follow its rules, that torch has no public way to ask for."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

plug_in_type = torch._C._get_privateuse1_backend_name
"""Returns the name of the PrivateUse1 device."""
REGISTER_PLUG_IN = (torch, "_register_device_module")
RUN_BACKWARD = (torch.autograd.graph, "_engine_run_backward")
"""The one function through which Python starts a backward pass."""


def cuda_like(device_type: str) -> Any:
    """Return `torch.cuda`, or the module of a device that simulates it, or None."""
    backend = vars(torch).get(device_type)
    return backend if device_type == "cuda" or getattr(backend, "simulates_cuda", False) else None


def capture_takes_generator(device_type: str) -> bool:
    """Say whether a capture makes other threads' draws raise. From 2.12, CUDAGeneratorState has no `capturing_`."""
    return device_type != "cuda" or _HAS_ONE_CAPTURE_STATE


_HAS_ONE_CAPTURE_STATE = tuple(map(int, torch.__version__.split(".")[:2])) < (2, 12)


def may_be_autograds_thread() -> bool:
    return bool(torch._C._current_graph_task_id() != -1 and torch._C._is_multithreading_enabled())


def device_of_op(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the device that an op with these arguments runs on, or None for a factory that names none."""
    if (device := kwargs.get("device")) is not None:
        return device
    with torch._C.DisableTorchFunction():  # modes and subclasses must not see us look
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor):
                device = value.device
                if value.dim() or device.type != "cpu":  # a CPU scalar goes with any device
                    break
    return device
