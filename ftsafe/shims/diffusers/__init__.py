"""The records of the shims for diffusers. They load with `import ftsafe.auto`, so nothing else belongs here."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "diffusers.init_weights",
        ("diffusers.models.modeling_utils",),
        "Loading a model replaces torch.nn.init, so other threads' layers stay uninitialised.",
    ),
    Shim(
        "diffusers.remote_code",
        ("diffusers.utils.dynamic_modules_utils",),
        "A load of custom code imports a file that another thread's load is still copying, and finds no class in it.",
    ),
    Shim(
        "diffusers.dtype",
        ("diffusers.models.modeling_utils",),
        "from_pretrained sets the default dtype of the whole process.",
    ),
    Shim(
        "diffusers.shared_model",
        ("diffusers.models.modeling_utils",),
        "A call's LoRA scale, or a video autoencoder's frame cache, reaches other threads' calls.",
    ),
    Shim(
        "diffusers.shared_pipeline",
        ("diffusers.pipelines.pipeline_utils", "diffusers.modular_pipelines.modular_pipeline"),
        "Two calls of one pipeline step the same scheduler, which gives other images or runs off its end.",
        "https://github.com/huggingface/diffusers/issues/7851",
    ),
    Shim(
        "diffusers.attention_backend",
        ("diffusers.models.attention_dispatch",),
        "Other threads get an attention_backend block's backend, and overlapping blocks leave it on.",
    ),
)
