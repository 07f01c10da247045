"""The records of the shims for accelerate. They load with `import ftsafe.auto`, so nothing else belongs here."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "accelerate.environment",
        ("accelerate.utils.environment",),
        "Every thread sees a patch_environment or clear_environment block, and variables are leaked or lost.",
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
        "accelerate.empty_weights",
        ("accelerate.big_modeling",),
        "init_empty_weights() gives every thread meta parameters, and overlapping blocks never stop doing so.",
        "https://github.com/huggingface/diffusers/issues/4296",
    ),
    Shim(
        "accelerate.state",
        ("accelerate.state", "accelerate.accelerator"),
        "A thread gets a half-built PartialState or AcceleratorState, or loses its own when another resets them.",
    ),
    Shim(
        "accelerate.offload_hooks",
        ("accelerate.utils.modeling", "accelerate.hooks"),
        "One call of an offloaded model drops the weights that another is using, which gives wrong values.",
    ),
    Shim(
        "accelerate.offload_index",
        ("accelerate.utils.offload",),
        "Threads that offload into one folder lose keys from index.json, and a reader can see half of it.",
    ),
    Shim(
        "accelerate.accumulation",
        ("accelerate.accelerator", "transformers.training_args"),
        "Accelerators and Trainers in two threads get each other's precision and gradient accumulation.",
    ),
    Shim(
        "accelerate.zero3_switch",
        ("accelerate.utils.dataclasses", "transformers.integrations.deepspeed"),
        "zero3_init_context_manager takes the DeepSpeed config away for a moment, so another load goes without ZeRO-3.",
    ),
    Shim(
        "accelerate.release_memory",
        ("accelerate.utils.memory",),
        "`release_memory` frees none of its caller's garbage while another thread is collecting.",
    ),
)
