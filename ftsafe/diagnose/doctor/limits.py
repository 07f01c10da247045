"""Versions that are known to crash, and the hazards that no shim can mend. docs/limits.md has the details."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple


class Note(NamedTuple):
    what: str
    advice: str


TORCH_LIMITS = (
    Note(
        "Plain settings, such as matmul precision and deterministic algorithms, change every thread, and so does a "
        "detect_anomaly block.",
        "Set them once, before the threads start.",
    ),
    Note(
        "`param.data = ...` frees memory that another thread's kernel may still be reading.",
        "Do it inside `with ftsafe.exclusive(model):`.",
    ),
)


def known_crashes(versions: Mapping[str, str], free_threaded: bool, active_shims: Collection[str]) -> Iterator[Note]:
    if not free_threaded or "torch" not in versions:
        return
    torch = tuple(map(int, re.findall(r"\d+", versions["torch"])[:2]))
    if torch < (2, 12):
        yield Note(
            f"torch {versions['torch']} may segfault when threads read one tensor's .grad or untyped_storage(), or "
            "offload weights, even under a lock: 2.9.1 does, and 2.12.0 does not.",
            "Upgrade torch to 2.12 or later.",
        )
    if "torch.compile_on_threads" in active_shims:  # it compares torch's build with the interpreter
        yield Note(
            "This torch was built for another patch release of Python, so a compiled function can segfault on a "
            "worker thread. With the shims on, worker threads run it uncompiled, except in a strict export.",
            "For compiled code on worker threads, use a torch and a Python that were built for each other.",
        )
