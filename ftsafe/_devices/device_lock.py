"""The opt-in side of the device gate. Both work with or without `install()`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ftsafe._devices.copy_gate import COPY_PATIENCE, HOLDS_DEVICE_LOCK, door_of, gate_copies, serial_blocks
from ftsafe._devices.device_doors import Door, Entry
from ftsafe._overrides.overrides import Overrides
from ftsafe._sync.gate import Gate

# Autograd has one thread per device. Another thread's backward may be parked on it, waiting for this lock.
_backward_on_this_thread = partial(torch.autograd.set_multithreading_enabled, False)


@contextmanager
def device_lock(device: Any, timeout: float = 600) -> Iterator[None]:
    """Keep other threads from copying to or from `device`, and from emptying its cache, until the block ends.

    Blocks nest. The owner may copy and run `backward()`, as may work wrapped in `ftsafe.carry` inside the block.
    Raises TimeoutError if other threads keep the device for `timeout` seconds.
    """
    device = _present_device(device)
    gate_copies(device.type)
    door, entry = door_of(device), Entry(is_exclusive=True)
    if door.gate_for_this_thread().holds_shared():
        raise RuntimeError(f"device_lock({str(device)!r}) was called from inside a copy, and would wait for itself")
    if not entry.enter([door], timeout):
        raise TimeoutError(f"other threads kept {device} for more than {timeout:g} s")
    try:
        with _inner_gate(door), _backward_on_this_thread():
            yield
    finally:
        entry.leave()


@contextmanager
def serial_copies() -> Iterator[None]:
    """Allow one copy at a time per device, in every thread, while any such block is open."""
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        gate_copies(accelerator.type)
    with Overrides() as scope:
        serial_blocks.add(scope)
        scope.on_close(lambda: serial_blocks.discard(scope))
        yield


@contextmanager
def _inner_gate(door: Door) -> Iterator[None]:
    outer, inner = door.inner_gate, Gate()
    values = {door: inner, HOLDS_DEVICE_LOCK: True}
    try:
        with Overrides(values, in_other_threads=_backward_on_this_thread, is_lock=True) as scope:
            door.inner_gate = inner
            scope.on_close(lambda: setattr(door, "inner_gate", outer))
            yield
    finally:
        if inner.acquire_exclusive(COPY_PATIENCE):  # carried copies that are still in flight end first
            inner.release_exclusive()


def _present_device(device: Any) -> torch.device:
    device = getattr(device, "device", device)  # a tensor, or a model that has one
    try:
        parsed = torch.device(device.replace(" ", "").lower() if isinstance(device, str) else device)
        backend = torch.get_device_module(parsed.type)
    except (RuntimeError, TypeError):
        raise ValueError(f"device_lock() takes a device such as 'cuda:0', not {device!r}") from None
    count = backend.device_count() if backend.is_available() else 0
    if (parsed.index or 0) >= count:
        raise ValueError(f"there is no device {parsed}: this machine has {count} of type {parsed.type}")
    if parsed.index is None and count > 1:
        return torch.device(parsed.type, backend.current_device())
    return parsed
