"""The records of the shims for triton. They load with `import ftsafe.auto`, so nothing else belongs here."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "triton.gil",
        ("importlib", "triton", "triton.runtime.interpreter", "torch._higher_order_ops.triton_kernel_wrap"),
        "Importing triton turns the GIL back on. With PYTHON_GIL=0 instead, threads that compile kernels crash.",
    ),
    Shim(
        "triton.autotuner",
        ("triton.runtime.autotuner",),
        "An autotuned kernel called from two threads tunes with the other call's arguments, or raises TypeError.",
    ),
)
