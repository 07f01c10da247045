"""The copy gate: copies hold their devices shared, and `empty_cache` or a `device_lock` keeps them out.

The allocator frees a block without waiting for a copy that another GPU has queued into it. That takes two GPUs, so
the gate is off, and copies cost what they do on stock, until `empty_cache` finds memory on several or a program asks.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ftsafe._errors import warn
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._sync import request
from ftsafe._sync.lock import Claim, Lock
from ftsafe._sync.modes import Access, writing
from ftsafe._sync.object_locks import locked
from ftsafe._torch import captures
from ftsafe._torch.copies import indices_in_use, intercept_copies

EMPTY_CACHE_TIMEOUT = 30.0
JANITOR_TIMEOUT = 0.5
"""Both end in skipping the pass. A copy may be waiting, on the device, for one that is queued behind the pass."""

devices = Lock("the device")
serial_blocks: set[object] = set()
"""The open `serial_copies` blocks. While there is one, every copy holds its devices alone."""

_CACHE = "cached memory"
_gated: set[str] = set()
_drained: set[str] = set()
"""The types whose copies from before the gate are known to have ended."""
_introduced_peers: set[tuple[Any, Any]] = set()
_peer_copies: dict[tuple[str, object], Any] = {}
"""For each type and stream, the event after its last copy between two devices."""


class _Copy(Claim):
    pass


def gate_copies(device_type: str) -> None:
    """Put copies to and from this type of device through the gate, from now on."""
    if device_type not in _gated:
        with locked(_gated):
            if device_type not in _gated:
                intercept_copies(device_type, _copy)
                _gated.add(device_type)


def whole(device: torch.device) -> Access:
    """Return the mode that keeps others from copying to or from `device`, and from emptying the cache."""
    return Access({_name(device), _CACHE}, {_name(device)})


def _name(device: torch.device) -> tuple[str, int]:
    return device.type, device.index or 0  # "cpu" and "cpu:0" are one device


@cache
def _access(to: torch.device, origin: torch.device, is_alone: bool, gated_types: int) -> Access:
    ends = {_name(end) for end in (to, origin) if end.type in _gated}
    # A cast stays on its device and stream, where the allocator does wait for it.
    return Access(ends | {_CACHE} if ends and to != origin else ends, ends if is_alone else frozenset())


def _copy(to: torch.device, origin: torch.device, copy: Callable[[], Any]) -> Any:
    is_peer = to != origin and to.type == origin.type != "cpu"
    # The first copy between two GPUs enables peer access, which remaps both devices' memory.
    is_alone = bool(serial_blocks) or (is_peer and (to, origin) not in _introduced_peers)
    claim = _Copy(devices, _access(to, origin, is_alone, len(_gated)), "a copy")
    try:
        claim.acquire()
        result = copy()
        if is_peer:
            _introduced_peers.add((to, origin))
            _note_peer_copy(origin)
        return result
    finally:
        claim.release()


def _note_peer_copy(origin: torch.device) -> None:
    backend = torch.get_device_module(origin.type)
    if hasattr(backend, "current_stream") and not _is_capturing(backend):
        stream = backend.current_stream(origin)  # torch runs the copy there
        _peer_copies[origin.type, stream] = stream.record_event()


def _is_capturing(backend: Any) -> bool:
    return hasattr(backend, "is_current_stream_capturing") and bool(backend.is_current_stream_capturing())


def empty_cache_safely(device_type: str, empty_cache: Callable[[], object]) -> None:
    copies = [block for block in request.current() if type(block) is _Copy]
    if copies:  # a finalizer, in the middle of a copy
        copies[-1].on_close(lambda: empty_cache_safely(device_type, empty_cache))
    elif not _try_to_empty(device_type, empty_cache, EMPTY_CACHE_TIMEOUT):
        warn(f"empty_cache was skipped: other threads kept a device for {EMPTY_CACHE_TIMEOUT:g} s")


def try_empty_cache(device_type: str) -> bool:
    """Empty the cache if the devices come free at once. Return False if it was skipped."""
    empty_cache = getattr(torch.get_device_module(device_type), "empty_cache", None)
    is_copying = any(type(block) is _Copy for block in request.current())
    return empty_cache is not None and not is_copying and _try_to_empty(device_type, empty_cache, JANITOR_TIMEOUT)


def _try_to_empty(device_type: str, empty_cache: Callable[[], object], timeout: float) -> bool:
    backend = getattr(torch, device_type, None)
    indices = indices_in_use(device_type)
    must_wait = len(indices) > 1 and not _is_capturing(backend)  # the allocator frees nothing during a capture
    if must_wait and captures.is_underway_elsewhere(device_type):  # nor during another's, which a wait would spoil
        return True
    if must_wait:
        gate_copies(device_type)
        _wait_for_queued_work(device_type, indices)  # before other threads' copies are kept out, since it can be long
    elif device_type not in _gated:
        empty_cache()
        return True
    claim = devices.hold(writing({_CACHE}), "empty_cache()", timeout)
    try:
        try:
            claim.acquire()
        except TimeoutError as error:
            pass_on_interruption(error)
            return False
        if must_wait:
            _wait_for_peer_copies(device_type)
        empty_cache()
        return True
    finally:
        claim.release()


def _wait_for_queued_work(device_type: str, indices: list[int]) -> None:
    """Wait for streams and events where that will do: waiting for a whole device has to wait out a graph capture."""
    backend = torch.get_device_module(device_type)
    for index in indices:
        if device_type not in _drained or not hasattr(backend, "default_stream"):
            backend.synchronize(index)
        else:  # with expandable segments the allocator waits for the current device's default stream, not the owner's
            backend.default_stream(index).synchronize()
    _drained.add(device_type)
    _wait_for_peer_copies(device_type)


def _wait_for_peer_copies(device_type: str) -> None:
    for (kind, _), event in _peer_copies.copy().items():
        if kind == device_type:
            event.synchronize()
