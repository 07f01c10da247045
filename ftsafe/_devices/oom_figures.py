"""The figures in an out-of-memory message, in each wording that torch's allocators have used."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from ftsafe._sizes import parse_size

_IS_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|DefaultCPUAllocator: (can't allocate|not enough)", re.I)
_SIZE = r"(\d+(?:\.\d+)? ?(?:bytes|[KMGTPE]i?B))"
_PATTERNS = {
    "requested": ["[Tt]ried to allocate {}", "Requested(?: size)? ?: {}"],
    "capacity": ["total capaci?ty of {}", "{} total capacity", "Device limit ?: {}"],
    "free": ["of which {} is free", "; {} free", r"Free \(according to CUDA\) ?: {}"],
    "allowed": ["{} allowed;", "max allowed: {}", r"user-supplied memory fraction\) ?: {}"],
    "allocated": [
        "{} is allocated by PyTorch",
        "{} already allocated",
        "MPS allocated: {}",
        "Currently allocated ?: {}",
    ],
    "cached": ["{} is reserved by PyTorch but unallocated", "; {} cached"],
    "reserved": ["{} reserved in total"],
    "this_process": ["this process has {} memory in use"],
}


@dataclass(frozen=True)
class Figures:
    """Sizes are in bytes. None means unknown."""

    device: str | None = None
    requested: int | None = None
    capacity: int | None = None
    free: int | None = None
    allowed: int | None = None
    """The limit set for this process."""
    allocated: int | None = None
    """In live tensors."""
    cached: int | None = None
    """Reserved by torch but unallocated."""
    reserved: int | None = None
    this_process: int | None = None
    """Including what torch's allocator does not manage."""
    other_processes: dict[int, int] = field(default_factory=dict)
    """By process id. In a container, this process may be listed here under the id that the host knows it by."""


def is_out_of_memory(message: str) -> bool:
    return _IS_OUT_OF_MEMORY.search(message) is not None


def read_figures(message: str) -> Figures:
    message = " ".join(message.split())  # a pasted message may have been wrapped
    sizes = {name: _first_size(patterns, message) for name, patterns in _PATTERNS.items()}
    allocated, cached, reserved = sizes["allocated"], sizes["cached"], sizes["reserved"]
    if allocated is not None and cached is not None:
        sizes["reserved"] = allocated + cached
    elif allocated is not None and reserved is not None:
        sizes["cached"] = max(reserved - allocated, 0)
    others = {int(pid): _bytes(size) for pid, size in re.findall(rf"Process (\d+) has {_SIZE} memory in use", message)}
    return Figures(device=_device(message), other_processes=others, **sizes)


def with_host_memory(figures: Figures) -> Figures:
    """Add what the system says now, because the CPU allocator's message names only the request."""
    meminfo = Path("/proc/meminfo")
    if not meminfo.exists():
        return replace(figures, device="cpu")
    import resource

    sizes = {name: int(size) * 1024 for name, size in re.findall(r"(\w+): +(\d+) kB", meminfo.read_text())}
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    mapped, resident = (int(pages) * os.sysconf("SC_PAGE_SIZE") for pages in _own_pages())
    is_limited = limit != resource.RLIM_INFINITY
    return replace(
        figures,
        device="cpu",
        capacity=sizes.get("MemTotal"),
        free=sizes.get("MemAvailable"),
        this_process=resident,
        allowed=limit if is_limited else None,
        reserved=mapped if is_limited else None,  # the limit is on address space
    )


def _own_pages() -> list[str]:
    return Path("/proc/self/statm").read_text().split()[:2]


def _first_size(patterns: list[str], message: str) -> int | None:
    matches = (re.search(pattern.format(_SIZE), message) for pattern in patterns)
    return next((_bytes(match[1]) for match in matches if match), None)


def _bytes(size: str) -> int:
    # The MPS allocator has written GB for GiB.
    return parse_size(re.sub("([KMGTPE])B", r"\1iB", size), "a size", minimum=0)


def _device(message: str) -> str | None:
    if "DefaultCPUAllocator" in message:
        return "cpu"
    if "MPS backend" in message:
        return "mps:0"
    device_type = "xpu" if "XPU" in message else "cuda" if re.search("CUDA|HIP", message) else None
    index = re.search(r"(?:GPU|on device) (\d+)", message)
    return f"{device_type}:{index[1]}" if device_type and index else device_type
