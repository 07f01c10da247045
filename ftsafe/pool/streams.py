"""The order between a worker's stream and the streams of those who submit and collect.

A task runs after what its submitter had queued, and ends with an event on each stream that it used. Its arguments
are held until then, and its results are recorded on the streams that will read them, so the allocator cannot hand
either out while a stream still needs them. That reaches tensors in containers, dataclasses and returned modules, and
those that the task added to an argument. The streams are the submitter's and that of whoever calls `result()`.

The order after the submitter holds for CPU workers too, and on each GPU that has a tensor among the arguments. A task
that is submitted from a capturing stream runs at once, outside the graph. Callbacks run on the default stream.
"""

import dataclasses
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ftsafe._process.interrupts import suppress
from ftsafe._torch.cuda import cuda_like, plug_in_type


class Origin(NamedTuple):
    """The submitter's stream on one device, and how far it had been filled."""

    backend: Any
    stream: Any
    event: Any


def origins_of(devices: Iterable[Any], arguments: object) -> list[Origin]:
    """Mark the caller's streams, for a task that may run on one of `devices`."""
    origins = []
    for device_type in ("cuda", plug_in_type()):
        backend = cuda_like(device_type)
        # An event in a capturing stream would become part of the graph. What is captured has not run anyway.
        if backend is None or not backend.is_initialized() or backend.is_current_stream_capturing():
            continue
        candidates = {device.index for device in devices if device.type == device_type}
        # Elsewhere the task uses the default stream, and so is in order already if the caller does too.
        others = {backend.current_device()}
        if backend.device_count() > 1:
            others.update(each.device.index for each in tensors_in(arguments) if each.device.type == device_type)
        for index in candidates | others:
            stream = backend.current_stream(index)
            if index in candidates or stream != backend.default_stream(index):
                origins.append(Origin(backend, stream, stream.record_event()))
    return origins


def wait_on_host(origins: Sequence[Origin], but_for: Any = None) -> None:
    """A wait on the device would hold up the default stream, which is everyone's."""
    for backend, stream, event in origins:
        if stream.device != but_for and stream != backend.default_stream(stream.device):
            event.synchronize()


def tensors_in(value: object, *, modules: bool = False) -> list[Any]:
    """Return each tensor in containers and dataclasses once, and with `modules` those of modules too."""
    tensors, seen, pending = [], {}, [value]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple | set | frozenset | deque):
            pending += value
        elif isinstance(value, dict):
            pending += dict.values(value)
        elif modules and isinstance(value, torch.nn.Module):
            pending += [*value.parameters(), *value.buffers()]
        elif dataclasses.is_dataclass(type(value)):
            pending += getattr(value, "__dict__", {}).values()
    return tensors


def hand_over(tensors: Iterable[Any], device: Any, origins: Iterable[Origin] = ()) -> None:
    """Keep the allocator from reusing those on `device` under the origin's stream, or by default the caller's."""
    stream = next((origin.stream for origin in origins if origin.stream.device == device), None)
    for tensor in tensors:
        if tensor.device == device:
            with suppress(RuntimeError, TypeError):  # sparse tensors and some subclasses have no such op
                stream = cuda_like(device.type).current_stream(device) if stream is None else stream
                tensor.record_stream(stream)
