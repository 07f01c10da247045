"""Versions that are known to crash, and the hazards that no shim can mend. docs/limits.md has the details."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Note(NamedTuple):
    what: str
    advice: str


TORCH_LIMITS = (
    Note(
        "sdpa_kernel, cudnn.flags, matmul precision, deterministic algorithms and detect_anomaly are C++ globals, "
        "so other threads see them.",
        "Set them once, before the threads start.",
    ),
    Note(
        "Module.to() and `param.data = ...` free memory that another thread's kernel may still be reading.",
        "Do it inside `with ftsafe.exclusive(model):`.",
    ),
    Note(
        "While torch.compile compiles, other threads can see its flags and have their random numbers rewound.",
        "Call a compiled function once before the threads start, or draw inside `with ftsafe.rng(seed):`.",
    ),
    Note(
        "First imports of torch._dynamo, torch._inductor or torch.export from several threads can fail or deadlock.",
        "Import them before the threads start.",
    ),
)


def known_crashes(versions: Mapping[str, str], python: str, free_threaded: bool) -> Iterator[Note]:
    if not free_threaded or "torch" not in versions:
        return
    torch = tuple(map(int, re.findall(r"\d+", versions["torch"])[:2]))
    if torch < (2, 12):
        yield Note(
            f"torch {versions['torch']} may segfault when threads read one tensor's .grad or untyped_storage(), or "
            "offload weights, even under a lock: 2.9.1 does, and 2.12.0 does not.",
            "Upgrade torch to 2.12 or later.",
        )
    if torch == (2, 16) and python == "3.14.7":
        yield Note(
            "With torch 2.16 on conda-forge's Python 3.14.7t, a compiled function that is called from a worker "
            "thread can segfault.",
            "Call compiled functions from the main thread.",
        )
