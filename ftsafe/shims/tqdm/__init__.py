"""The records of the shims for tqdm. They load with `import ftsafe.auto`, so nothing else belongs here."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "tqdm.class_lock",
        ("tqdm.contrib.concurrent",),
        "Overlapping thread_map calls delete the bar class's lock from under each other: AttributeError: _lock.",
        "https://github.com/huggingface/datasets/issues/7660",
    ),
)
