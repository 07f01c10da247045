from ftsafe.core.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "torch.device_copies",
        ("torch",),
        "empty_cache() releases device memory while another thread's .to() copy is in flight.",
        "https://github.com/pytorch/pytorch/issues/196257",
    ),
    Shim(
        "torch.cuda_linalg",
        ("torch",),
        "Threads that make the first CUDA linalg call together get 'lazy wrapper should be called at most once'.",
        "https://github.com/pytorch/pytorch/issues/90613",
    ),
)
