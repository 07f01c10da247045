"""The records of the shims for huggingface_hub. They load with `import ftsafe.auto`, so nothing else belongs here."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "huggingface_hub.shared_client",
        ("huggingface_hub.utils._http",),
        "close_session(), which any refused connection calls, closes the client under other threads' requests.",
        releases={"huggingface_hub.utils._http": "1.0-"},
    ),
)
