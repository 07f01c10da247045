"""Facts about CUDA, and about devices that follow its rules, that torch has no public way to ask for."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from ftsafe._process.interrupts import suppress

_cuda: Any = torch.cuda
plug_in_type = torch._C._get_privateuse1_backend_name
"""Returns the name of the PrivateUse1 device."""
REGISTER_PLUG_IN = (torch, "_register_device_module")
RUN_BACKWARD = (torch.autograd.graph, "_engine_run_backward")
"""The one function through which Python starts a backward pass."""


def cuda_like(device_type: str) -> Any:
    """Return `torch.cuda`, or the module of a device that simulates it, or None."""
    backend = vars(torch).get(device_type)
    return backend if device_type == "cuda" or getattr(backend, "simulates_cuda", False) else None


simulated: dict[str, Any] = {}
"""A simulated device enters itself here, by its type."""


def may_have_streams() -> bool:
    return bool(_cuda._initialized or simulated)


def started() -> dict[str, Any]:
    """Return the backends that this process can use, by their types. A forked child cannot use CUDA."""
    return {"cuda": _cuda, **simulated} if _cuda.is_initialized() else simulated


def side_streams() -> tuple[tuple[Any, Any], ...] | None:
    """Return the caller's current streams that are not the default ones, with their backends. None if it captures."""
    found: tuple[tuple[Any, Any], ...] = ()
    for backend in started().values():
        for index in range(len(backend.default_generators)):
            if backend is _cuda and not torch._C._cuda_getCurrentRawStream(index):  # the default one's handle is 0
                continue
            if (stream := backend.current_stream(index)) != backend.default_stream(index):
                if _is_capturing_on(backend, index):
                    return None
                found += ((backend, stream),)
    return found


def _is_capturing_on(backend: Any, index: int) -> bool:
    with backend.device(index) if index != backend.current_device() else nullcontext():
        return bool(backend.is_current_stream_capturing())


def record_current_stream(tensor: Any, backends: Mapping[str, Any]) -> None:
    # Sparse tensors and some subclasses have no such op.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), suppress(RuntimeError, TypeError):
        if (backend := backends.get(tensor.device.type)) is not None:
            tensor.record_stream(backend.current_stream(tensor.device))


CAPTURE_TAKES_GENERATOR = tuple(map(int, torch.__version__.split(".")[:2])) < (2, 12)
"""Whether a capture makes other threads' draws raise. From 2.12, CUDAGeneratorState has no `capturing_`."""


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
