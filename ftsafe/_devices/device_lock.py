"""The opt-in side of the copy gate. Both work with or without `install()`."""

from collections.abc import Iterator
from time import monotonic
from typing import Any

import torch

from ftsafe._devices.copy_gate import devices, gate_copies, serial_blocks, whole
from ftsafe._overrides.decorators import decorating
from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.propagation import ExplicitBlock
from ftsafe._process.interrupts import pass_on_interruption


@decorating
def device_lock(device: Any, timeout: float = 600) -> Iterator[None]:
    """Keep other threads from copying to or from `device`, and from emptying its cache, until the block ends.

    Blocks nest. The owner may copy and run `backward()`, as may work wrapped in `ftsafe.carry` inside the block.
    Raises TimeoutError if other threads keep the device for `timeout` seconds.

    `device` is a device, its name, or a tensor on it. Other threads' kernels go on; casts on the device count as
    copies. Take several locks in the same order everywhere. Once a type of device has been locked, every later copy on
    it passes a Python kernel, so `device_lock("cpu")` slows the CPU's copies for good.
    """
    device = _present_device(device)
    gate_copies(device.type)
    claim = ExplicitBlock(devices, whole(device), f"ftsafe.device_lock({str(device)!r})")
    claim.timeout, claim.deadline = timeout, monotonic() + timeout
    with claim:
        yield


@decorating
def serial_copies() -> Iterator[None]:
    """Allow one copy at a time per device, in every thread, while any such block is open."""
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        gate_copies(accelerator.type)
    with Overrides() as scope:
        serial_blocks.add(scope)
        scope.on_close(lambda: serial_blocks.discard(scope))
        yield


def _present_device(device: Any) -> torch.device:
    device = getattr(device, "device", device)  # a tensor, or a model that has one
    try:
        parsed = torch.device(device.replace(" ", "").lower() if isinstance(device, str) else device)
        backend = torch.get_device_module(parsed.type)
    except (RuntimeError, TypeError) as error:
        pass_on_interruption(error)
        raise ValueError(f"device_lock() takes a device such as 'cuda:0', not {device!r}") from None
    count = backend.device_count() if backend.is_available() else 0
    if (parsed.index or 0) >= count:
        raise ValueError(f"there is no device {parsed}: this machine has {count} of type {parsed.type}")
    if parsed.index is None and count > 1:
        return torch.device(parsed.type, backend.current_device())
    return parsed
