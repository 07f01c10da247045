"""The records of the shims for openai-whisper. They load with `import ftsafe.auto`."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "whisper.cache_hooks",
        ("whisper.model",),
        "A decode's hooks also put other requests' keys and values into its cache, and give them its own.",
    ),
)
