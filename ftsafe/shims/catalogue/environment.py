from ftsafe.core.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "accelerate.environment",
        ("accelerate.utils.environment",),
        "Overlapping patch_environment or clear_environment blocks raise KeyError, leak variables or lose them.",
    ),
    Shim(
        "accelerate.to_kwargs",
        ("accelerate.utils.dataclasses",),
        "Every Accelerator() empties os.environ for a moment, and two at once can lose variables for good.",
    ),
    Shim(
        "accelerate.cuda_check",
        ("accelerate.utils.imports",),
        "is_cuda_available() writes the environment: it raises KeyError and flips other threads' CUDA check.",
    ),
    Shim(
        "transformers.mlu_check",
        ("transformers.utils.import_utils",),
        "is_torch_mlu_available() writes the environment, and two calls at once leave the variable set.",
    ),
    Shim(
        "peft.environment",
        ("peft.tuners.boft.layer",),
        "BOFT's copy of patch_environment leaks CC and CXX when two blocks overlap.",
    ),
)
