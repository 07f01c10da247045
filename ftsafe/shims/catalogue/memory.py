from ftsafe.core.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "accelerate.release_memory",
        ("accelerate.utils.memory",),
        "`release_memory` frees none of its caller's garbage while another thread is collecting.",
    ),
)
