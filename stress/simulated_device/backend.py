"""`torch.sim`: the part of `torch.cuda` that is simulated, and some counters and hooks that a GPU lacks."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ftsafe.stress.simulated_device import queues
from ftsafe.stress.simulated_device.generator import DEFAULTS, Generator
from ftsafe.stress.simulated_device.graphs import CUDAGraph, graph
from ftsafe.stress.simulated_device.streams import (
    Event,
    Stream,
    current_device,
    current_stream,
    default_stream,
    device,
    index_of,
    is_current_stream_capturing,
    set_device,
    set_stream,
    stream,
)

__all__ = [
    "CUDAGraph",
    "Event",
    "Generator",
    "Stream",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "graph",
    "is_current_stream_capturing",
    "set_device",
    "set_stream",
    "stream",
]

simulates_cuda = True
"""Tells ftsafe to treat this device as it treats CUDA."""
visible_devices = 1
default_generators = DEFAULTS

collisions = 0
"""How many copies `empty_cache` has met in flight. Each of those delivers zeros."""
most_copies_at_once = 0
cache_passes = 0
synchronizations = 0
"""Of a whole device."""
during_copy: Callable[[], object] = tuple
"""Called in the middle of each copy, to force a meeting."""
during_draw: Callable[[], object] = tuple
"""Called in each random op, just before it reads its generator."""

_CYCLES_PER_SECOND = 2e9
_initialized = True  # checkpointing saves the generator only where it finds this
_lock = threading.Lock()
_copies: set[threading.Event] = set()


def enqueue(job: Callable[[], object]) -> None:
    """Put `job` on the current stream. `enqueue(event.wait)` is a kernel that runs until the event is set."""
    current_stream().queue.enqueue(job)


def _sleep(cycles: int) -> None:
    enqueue(lambda: time.sleep(cycles / _CYCLES_PER_SECOND))


def synchronize(device: Any = None) -> None:
    global synchronizations
    with _lock:
        synchronizations += 1
    queues.synchronize_device(index_of(device))


def empty_cache() -> None:
    global cache_passes, collisions
    with _lock:
        cache_passes += 1
        for is_spoiled in _copies if visible_devices > 1 else ():  # on a real card, with one, copies come to no harm
            collisions += 1
            is_spoiled.set()


@contextmanager
def copy_in_flight() -> Iterator[threading.Event]:
    global most_copies_at_once
    is_spoiled = threading.Event()
    with _lock:
        _copies.add(is_spoiled)
        most_copies_at_once = max(most_copies_at_once, len(_copies))
    try:
        during_copy()
        yield is_spoiled
    finally:
        with _lock:
            _copies.remove(is_spoiled)


def manual_seed(seed: int) -> None:
    default_generators[current_device()].manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for generator in default_generators:
        generator.manual_seed(seed)


def initial_seed() -> int:
    return default_generators[current_device()].initial_seed()


def get_rng_state(device: Any = None) -> Any:
    return default_generators[index_of(device)].get_state()


def set_rng_state(new_state: Any, device: Any = None) -> None:
    default_generators[index_of(device)].set_state(new_state)


def get_amp_supported_dtype() -> list[Any]:
    return [torch.float16, torch.bfloat16]


def device_count() -> int:
    return visible_devices


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False
