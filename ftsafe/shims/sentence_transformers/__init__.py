"""The records of the shims for sentence-transformers. They load with `import ftsafe.auto`."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "sentence_transformers.whole_calls",
        ("sentence_transformers",),
        "A swap of the weights lands between two batches of one encode() or predict(), even inside ftsafe.exclusive.",
    ),
    Shim(
        "sentence_transformers.truncation",
        ("sentence_transformers",),
        "truncate_embeddings() cuts other requests' embeddings too, and blocks that cross leave it on for good.",
    ),
)
