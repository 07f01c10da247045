from ftsafe.core.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "accelerate.empty_weights",
        ("accelerate.big_modeling",),
        "init_empty_weights() gives every thread meta parameters, and overlapping blocks never stop doing so.",
        "https://github.com/huggingface/diffusers/issues/4296",
    ),
    Shim(
        "accelerate.state",
        ("accelerate.state",),
        "A thread gets a half-built PartialState or AcceleratorState while another builds the first one.",
    ),
    Shim(
        "transformers.empty_weights",
        ("transformers.integrations.accelerate", "transformers.initialization"),
        "Building on the meta device replaces register_parameter (4.x) or torch.linspace (5.x) for every thread.",
        "https://github.com/huggingface/transformers/issues/40357",
    ),
    Shim(
        "transformers.init_weights",
        ("transformers.initialization", "transformers.modeling_utils"),
        "Loading or building a model replaces torch.nn.init, so other threads' layers stay uninitialised.",
    ),
    Shim(
        "transformers.tie_weights",
        ("transformers.initialization",),
        "While one model loads, models built or loaded by other threads are left untied.",
        "https://github.com/huggingface/transformers/pull/44940",
    ),
    Shim(
        "transformers.dtype",
        ("transformers.modeling_utils",),
        "from_pretrained and from_config set the default dtype of the whole process.",
    ),
    Shim(
        "transformers.loader_flags",
        ("transformers.modeling_utils",),
        "One load's quantized or ZeRO-3 flag changes how other threads build their models.",
    ),
    Shim(
        "transformers.kernel_trust",
        ("transformers.integrations.hub_kernels",),
        "One load's allow_all_kernels=True makes every thread trust any kernel repository.",
    ),
    Shim(
        "transformers.class_patches",
        ("transformers.monkey_patching",),
        "One load's class patches and fusions end up in other threads' models.",
    ),
    Shim(
        "transformers.device_map",
        ("transformers.integrations.accelerate",),
        "One load turns off the device-map check for every thread, and overlapping loads leave it off.",
    ),
    Shim(
        "transformers.flash_attention",
        ("transformers.modeling_flash_attention_utils",),
        "Models with different flash-attention implementations get each other's kernels.",
    ),
    Shim(
        "peft.empty_weights",
        ("peft.utils.integrations",),
        "Loading an adapter with low_cpu_mem_usage gives every thread meta parameters.",
        "https://github.com/huggingface/peft/issues/3605",
    ),
    Shim(
        "diffusers.init_weights",
        ("diffusers.models.modeling_utils",),
        "Loading a model replaces torch.nn.init, so other threads' layers stay uninitialised.",
    ),
    Shim(
        "diffusers.dtype",
        ("diffusers.models.modeling_utils",),
        "from_pretrained sets the default dtype of the whole process.",
    ),
    Shim(
        "tqdm.class_lock",
        ("tqdm.contrib.concurrent",),
        "Overlapping thread_map calls delete the bar class's lock from under each other: AttributeError: _lock.",
        "https://github.com/huggingface/datasets/issues/7660",
    ),
)
