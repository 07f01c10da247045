"""What the figures say about each possible cause of an out-of-memory error.

"Consistent" is not proof, and several causes can be consistent at once. Without the figures to judge, a cause is
"unknown", however common it is.
"""

from typing import Literal, NamedTuple

from ftsafe._devices.oom_figures import Figures
from ftsafe._sizes import format_size as size

_SLACK = 64 << 20
"""Messages round to 0.01 GiB, and a driver keeps some of what it calls free."""
_NEARLY_ALL = 0.9
"""The share of a device that tensors can fill; the context and libraries take the rest."""


class Finding(NamedTuple):
    verdict: Literal["ruled out", "consistent", "unknown"]
    reason: str


_NO_FIGURES = Finding("unknown", "the figures to judge this are missing")


def judge(figures: Figures, in_flight: dict[str, int]) -> dict[str, Finding]:
    return {
        "model size": _model_size(figures),
        "fragmentation": _fragmentation(figures),
        "memory limit": _memory_limit(figures),
        "other processes": _other_processes(figures),
        "concurrent tasks": _concurrent_tasks(figures, in_flight),
        "driver or host": _driver_or_host(figures),
    }


def _headroom(figures: Figures) -> int | None:
    """How much more torch could have reserved."""
    bounds = [] if figures.free is None else [figures.free]
    held = figures.reserved if figures.reserved is not None else figures.allocated
    if figures.allowed is not None and held is not None:
        bounds.append(max(figures.allowed - held, 0))
    return min(bounds, default=None)


def _fits(figures: Figures, room: int | None) -> bool:
    return figures.requested is not None and room is not None and figures.requested + _SLACK <= room


def _had_room(figures: Figures) -> bool:
    return figures.free is not None and _fits(figures, _headroom(figures))


def _model_size(figures: Figures) -> Finding:
    if _had_room(figures):
        return Finding("ruled out", "there was room for the request beside all that was allocated")
    held = figures.this_process if figures.allocated is None else figures.allocated
    limits = [limit for limit in (figures.capacity, figures.allowed) if limit is not None]
    if figures.requested is None or held is None or not limits:
        return _NO_FIGURES
    needed = held + figures.requested
    reason = f"memory in use and the request come to {size(needed)}, of {size(min(limits))}"
    if needed > _NEARLY_ALL * min(limits):
        return Finding("consistent", reason)
    # On a small device the context alone is more than a tenth, and MPS counts other allocations against its limit.
    is_clear = figures.capacity is not None and min(limits) - needed > 1 << 30
    return Finding("ruled out" if is_clear else "unknown", reason)


def _fragmentation(figures: Figures) -> Finding:
    if figures.device != "cpu" and _had_room(figures):
        return Finding("ruled out", "the request fitted in free memory, without any cached block")
    headroom = _headroom(figures)
    if figures.requested is None or figures.cached is None or headroom is None:
        return _NO_FIGURES
    if figures.cached and figures.cached + headroom >= figures.requested:
        return Finding("consistent", f"the request would fit if the {size(figures.cached)} cached could be used")
    return Finding("ruled out", f"the request would not fit even with all {size(figures.cached)} cached")


def _memory_limit(figures: Figures) -> Finding:
    if figures.allowed is None:
        if figures.capacity is None or figures.device == "cpu":
            return Finding("unknown", "no limit is reported; a container's would not show")
        return Finding("ruled out", "torch names its per-process limit when one is set, and named none")
    held = figures.reserved if figures.reserved is not None else figures.allocated
    if figures.requested is None or held is None:
        return _NO_FIGURES
    reason = f"the process is allowed {size(figures.allowed)} and has {size(held)}"
    if not _fits(figures, figures.allowed - held):
        return Finding("consistent", reason)
    return Finding("unknown" if figures.reserved is None else "ruled out", reason)


def _other_processes(figures: Figures) -> Finding:
    own = figures.reserved if figures.this_process is None else figures.this_process
    if figures.requested is None or figures.capacity is None or figures.free is None or own is None:
        return _NO_FIGURES
    if _fits(figures, figures.free):
        if not _had_room(figures):
            return Finding("ruled out", "the device had room, but this process was at its limit")
        return Finding("unknown", "free memory is read after the refusal, so a brief spike would not show")
    elsewhere = max(figures.capacity - figures.free - own, 0)
    if elsewhere < max(figures.requested - figures.free, _SLACK):
        return Finding("ruled out", f"they hold at most {size(elsewhere)}, too little to matter")
    if figures.this_process is None and len(figures.other_processes) < 2:
        return Finding("unknown", f"{size(elsewhere)} is in use outside torch's allocator, here or in other processes")
    return Finding("consistent", f"up to {size(elsewhere)} is in use outside this process")


def _concurrent_tasks(figures: Figures, in_flight: dict[str, int]) -> Finding:
    running = [nbytes for name, nbytes in in_flight.items() if name != "queued"]
    headroom = _headroom(figures)
    if len(running) < 2:
        return Finding("unknown", "only the bytes that DevicePool tasks declare are known")
    reason = f"{len(running)} pool tasks were running with {size(sum(running))}"
    if figures.requested is None or headroom is None or _had_room(figures):
        return Finding("unknown", reason)
    if sum(running) - min(running) >= figures.requested - headroom:
        return Finding("consistent", f"{reason}; a lower max_bytes would run fewer at once")
    return Finding("unknown", f"{reason}, which alone does not cover the shortfall")


def _driver_or_host(figures: Figures) -> Finding:
    if _had_room(figures):
        return Finding("unknown", "the request was refused although there was room, and the message does not say why")
    if figures.requested is None or figures.free is None:
        return _NO_FIGURES
    return Finding("ruled out", "there was too little room, which explains the refusal")
