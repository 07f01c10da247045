"""`ftsafe.explain_oom`: what an out-of-memory error does and does not tell."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from ftsafe._devices.oom_causes import Finding, judge
from ftsafe._devices.oom_figures import Figures, is_out_of_memory, read_figures, with_host_memory
from ftsafe._sizes import format_size

in_flight_counters: list[Callable[[str | None], dict[str, int]]] = []
"""Whatever runs tasks on devices adds a function here that gives their bytes on a named device."""

_HEADING = "ftsafe: out of memory"
_SETTINGS = (
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "PYTORCH_MPS_HIGH_WATERMARK_RATIO",
    "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
)


@dataclass(frozen=True)
class OomReport(Figures):
    """`str()` gives the report as text."""

    settings: dict[str, str] | None = None
    """The allocator's environment variables that are set. None for a message from elsewhere."""
    in_flight: dict[str, int] = field(default_factory=dict)
    """The bytes of each pool worker's task, by thread name, and those still "queued"."""
    causes: dict[str, Finding] = field(default_factory=dict)

    def __str__(self) -> str:
        sizes = {
            "requested": self.requested,
            "free": self.free,
            "capacity": self.capacity,
            "reserved": self.reserved,
            "allocated": self.allocated,
            "cached": self.cached,
            "allowed": self.allowed,
        }
        rows = {label: "not reported" if size is None else format_size(size) for label, size in sizes.items()}
        rows["other processes"] = _listed({f"pid {pid}": size for pid, size in self.other_processes.items()})
        settings = " ".join(f"{name}={value!r}" for name, value in (self.settings or {}).items())
        rows["settings"] = "not reported" if self.settings is None else settings or "none in the environment"
        rows["bytes in flight"] = _listed(self.in_flight)
        lines = [f"{_HEADING} on {self.device}" if self.device else _HEADING]
        lines += [f"  {label:<17}{text}" for label, text in rows.items()]
        lines.append("Causes:")
        lines += [f"  {cause:<17}{verdict}: {reason}" for cause, (verdict, reason) in self.causes.items()]
        return "\n".join(lines)


def explain_oom(error: BaseException | str) -> OomReport:
    """Return a report on an out-of-memory exception, or on its message from a log. `str()` gives it as text.

    It has the `device`, and the bytes `requested`, `free`, `capacity`, `reserved`, `allocated`, `cached`, `allowed`,
    `this_process` and `other_processes`. Each of its `causes` has a `reason` and a `verdict`: ruled out, consistent
    (which is not proof) or unknown. For an exception it adds the allocator's `settings` and pool tasks `in_flight`.
    """
    if not isinstance(error, BaseException | str):
        raise TypeError(f"explain_oom takes an exception or its message, not {type(error).__name__}")
    original = _find_out_of_memory(error)
    if original is None:
        raise ValueError(f"not an out-of-memory error: {_text(error)[:200]!r}")
    figures, settings, in_flight = read_figures(_text(original)), None, {}
    if isinstance(original, BaseException):
        if figures.device == "cpu" or isinstance(original, MemoryError):
            figures = with_host_memory(figures)
        settings = {name: value for name in _SETTINGS if (value := os.environ.get(name)) is not None}
        in_flight = {name: size for count in in_flight_counters for name, size in count(figures.device).items()}
    return OomReport(**vars(figures), settings=settings, in_flight=in_flight, causes=judge(figures, in_flight))


def annotate(error: BaseException) -> None:
    """Add the report as a note, once, if this is an out-of-memory error."""
    has_note = any(note.startswith(_HEADING) for note in getattr(error, "__notes__", ()))
    if not has_note and _find_out_of_memory(error) is not None:
        error.add_note(str(explain_oom(error)))


def _find_out_of_memory(error: BaseException | str) -> BaseException | str | None:
    """Libraries wrap the allocator's error in their own, so take the deepest cause that is one."""
    chain = [error]
    while (cause := getattr(chain[-1], "__cause__", None)) is not None and cause not in chain:
        chain.append(cause)
    found = (each for each in reversed(chain) if isinstance(each, MemoryError) or is_out_of_memory(_text(each)))
    return next(found, None)


def _text(error: BaseException | str) -> str:
    return error if isinstance(error, str) else f"{type(error).__name__}: {error}"


def _listed(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items()) or "none reported"
