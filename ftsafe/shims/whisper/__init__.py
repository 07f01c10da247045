"""The records of the shims for openai-whisper. They load with `import ftsafe.auto`."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "whisper.cache_hooks",
        ("whisper.model",),
        "A decode's hooks also put other requests' keys and values into its cache, and give them its own.",
    ),
    Shim(
        "whisper.attention_switch",
        ("whisper.model",),
        "Word timestamps turn fused attention off for all requests, and one that ends turns it on under the others.",
    ),
)
