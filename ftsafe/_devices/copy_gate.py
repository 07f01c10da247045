"""The device gate: copies enter shared, and `empty_cache` enters alone.

Copies are caught by a kernel for `aten::copy_` on the device's dispatch key. Every route to a copy ends there,
no-op and CPU calls never do, and `Tensor.to` stays the object that subclasses and dynamo expect. The kernel is
never removed, since torch cannot unregister while other threads dispatch; with no writer it only passes through.
"""

import warnings
from _thread import get_ident
from collections.abc import Callable
from typing import Any

import torch

from ftsafe._devices.device_doors import Door, Entry
from ftsafe._errors import FtsafeWarning
from ftsafe._process.fork import LeafLock
from ftsafe._sync import request
from ftsafe._torch.eager import never_compiled

COPY_PATIENCE = 60.0
EMPTY_CACHE_PATIENCE = 30.0
JANITOR_PATIENCE = 0.5
HOLDS_DEVICE_LOCK = "holds a device lock"
_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

serial_blocks: set[object] = set()
"""The open `serial_copies` blocks. While there is one, every copy enters alone."""

_lock = LeafLock()
_libraries: dict[str, Any] = {}
_doors: dict[torch.device, Door] = {}
_doors_by_route: dict[tuple[torch.device, torch.device, int], tuple[Door, ...]] = {}
_new_devices = Door(None)  # entered shared to add a door, so that no device appears during an empty_cache
_introduced_peers: set[tuple[Door, ...]] = set()
_deferred: dict[int, list[Callable[[], object]]] = {}


def gate_copies(device_type: str) -> None:
    """Put copies to and from this type of device through the gate, from now on."""
    if device_type in _libraries:
        return
    key = torch._C._dispatch_key_for_device(device_type)
    library = torch.library.Library("aten", "IMPL")
    with _lock:  # both calls go straight to C++
        if device_type not in _libraries:
            kernel = _gated(torch.library.get_kernel("aten::copy_", key).call_boxed)
            library.m.impl("copy_", key, kernel, True)  # not library.impl, which would bar a backend's own kernel
            _libraries[device_type] = library


def door_of(device: torch.device) -> Door:
    door = _doors.get(device)
    if door is None:
        entry = Entry(is_exclusive=False)
        entry.enter([_new_devices], COPY_PATIENCE)
        # "cpu" and "cpu:0" are one device.
        door = _doors.setdefault(indexed := torch.device(device.type, device.index or 0), Door(indexed))
        _doors[device] = door
        entry.leave()
    return door


def _all_doors() -> list[Door]:
    return list(dict.fromkeys(_doors.copy().values()))


def run_alone(device_type: str, empty_cache: Callable[[], object]) -> None:
    """Run `empty_cache` once no copy is in flight on any device, and those of this type have finished their work."""
    if _is_inside_a_copy():
        _deferred.setdefault(get_ident(), []).append(lambda: run_alone(device_type, empty_cache))
    elif not _try_alone(device_type, empty_cache, EMPTY_CACHE_PATIENCE):
        message = f"empty_cache was skipped: other threads kept a device for {EMPTY_CACHE_PATIENCE:g} s"
        warnings.warn(message, FtsafeWarning, stacklevel=4)


def try_empty_cache(device_type: str) -> bool:
    """Empty the cache if the devices come free at once. Return False if it was skipped."""
    empty_cache = getattr(torch.get_device_module(device_type), "empty_cache", None)
    return (
        empty_cache is not None and not _is_inside_a_copy() and _try_alone(device_type, empty_cache, JANITOR_PATIENCE)
    )


def _try_alone(device_type: str, action: Callable[[], object], timeout: float) -> bool:
    entry = Entry(is_exclusive=True)
    is_nested = _new_devices.gate.holds_exclusive()
    while entry.enter([*(doors := _all_doors()), _new_devices], timeout):
        try:
            if doors == _all_doors():
                if not is_nested:
                    _synchronize(device_type)
                action()
                return True
        finally:
            entry.leave()
    return False


def _synchronize(device_type: str) -> None:
    """Wait for the devices themselves: `.to()` returns before the GPU has finished with its buffers."""
    backend: Any = getattr(torch, device_type, None)
    if device_type == "cuda":
        # Synchronizing would break a graph capture, and would create a context on a GPU that has none.
        if backend.is_initialized() and not backend._is_in_bad_fork() and not backend.is_current_stream_capturing():
            for index in filter(torch._C._cuda_hasPrimaryContext, range(backend.device_count())):
                backend.synchronize(index)
    elif hasattr(backend, "synchronize"):
        for device in {device for device in _doors.copy() if device.type == device_type and device.index is not None}:
            backend.synchronize(*[device] * (backend.device_count() > 1))  # mps takes no argument


def _is_inside_a_copy() -> bool:
    return any(door.gate_for_this_thread().holds_shared() for door in _all_doors())


def _gated(stock_copy: Callable[..., Any]) -> Callable[..., Any]:
    has_overrides = torch._C._has_torch_function_variadic

    @never_compiled
    def gated_copy(keyset: Any, target: Any, source: Any, non_blocking: bool = False) -> Any:
        if type(source) in _SCALAR_DTYPES:
            source = _wrapped(source)
        if has_overrides(target, source):
            with torch._C.DisableTorchFunction():  # modes and subclasses must not see us look
                doors = _doors_between(target, source)
        else:
            doors = _doors_between(target, source)

        leave: Callable[[], None]
        # The usual case, spelled out for speed: one device, with nobody in the way.
        if len(doors) == 1 and not serial_blocks and (gate := doors[0].gate).acquire_shared(0):
            leave = gate.release_shared
        else:
            leave = _enter_for_copy(doors).leave
        try:
            result = stock_copy(keyset, target, source, non_blocking)
            if len(doors) > 1:
                _introduced_peers.add(doors)
            return result
        finally:
            leave()
            if _deferred and not _is_inside_a_copy():
                for action in _deferred.pop(get_ident(), ()):
                    action()

    return gated_copy


def _wrapped(scalar: Any) -> Any:
    """A number that `copy_` was given reaches a Python kernel as a number, but the stock kernel needs a tensor."""
    is_unsigned = type(scalar) is int and scalar >= 2**63
    with torch._C.DisableTorchFunction():
        return torch.tensor(scalar, dtype=torch.uint64 if is_unsigned else _SCALAR_DTYPES[type(scalar)], device="cpu")


def _doors_between(target: Any, source: Any) -> tuple[Door, ...]:
    route = (target.device, source.device, len(_libraries))
    doors = _doors_by_route.get(route)
    if doors is None:
        gated = (door_of(end) for end in route[:2] if end.type in _libraries)
        doors = _doors_by_route[route] = tuple(dict.fromkeys(gated))
    return doors


def _enter_for_copy(doors: tuple[Door, ...]) -> Entry:
    # The first copy between two GPUs enables peer access, which remaps both devices' memory.
    entry = Entry(is_exclusive=bool(serial_blocks) or (len(doors) > 1 and doors not in _introduced_peers))
    has_warned = False
    while not entry.enter(doors, COPY_PATIENCE):
        problem = f"a copy has waited {COPY_PATIENCE:g} s for another thread's device_lock"
        if request.lookup(HOLDS_DEVICE_LOCK):
            raise TimeoutError(f"{problem}, while holding one itself: the two are probably waiting for each other")
        if not has_warned:
            advice = "If that thread is waiting for this one, it should hand the work over with ftsafe.carry."
            warnings.warn(f"{problem}. {advice}", FtsafeWarning, stacklevel=3)
            has_warned = True
    return entry
