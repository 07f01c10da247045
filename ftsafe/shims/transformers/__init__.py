"""The records of the shims for transformers. They load with `import ftsafe.auto`, so nothing else belongs here."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "transformers.mlu_check",
        ("transformers.utils.import_utils",),
        "is_torch_mlu_available() writes the environment, and two calls at once leave the variable set.",
    ),
    Shim(
        "transformers.empty_weights",
        ("transformers.integrations.accelerate", "transformers.initialization"),
        "Building on the meta device replaces register_parameter (4.x) or torch.linspace (5.x) for every thread.",
        "https://github.com/huggingface/transformers/issues/40357",
        releases={"transformers.integrations.accelerate": "-5.0", "transformers.initialization": "5.6-"},
    ),
    Shim(
        "transformers.init_weights",
        ("transformers.initialization", "transformers.modeling_utils"),
        "Loading or building a model replaces torch.nn.init, so other threads' layers stay uninitialised.",
        releases={"transformers.initialization": "5.0-", "transformers.modeling_utils": "-5.0"},
    ),
    Shim(
        "transformers.tie_weights",
        ("transformers.initialization",),
        "While one model loads, models built or loaded by other threads are left untied.",
        "https://github.com/huggingface/transformers/pull/44940",
        releases={"transformers.initialization": "5.1-"},
    ),
    Shim(
        "transformers.remote_code",
        ("transformers.dynamic_module_utils",),
        "A load of custom code imports a file that another thread's load is still copying, and finds no class in it.",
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
        releases={"transformers.integrations.hub_kernels": "5.3-"},
    ),
    Shim(
        "transformers.class_patches",
        ("transformers.monkey_patching",),
        "One load's class patches and fusions end up in other threads' models.",
        releases={"transformers.monkey_patching": "5.3-"},
    ),
    Shim(
        "transformers.device_map",
        ("transformers.integrations.accelerate",),
        "One load turns off the device-map check for every thread, and overlapping loads leave it off.",
        releases={"transformers.integrations.accelerate": "5.17-"},
    ),
    Shim(
        "transformers.flash_attention",
        ("transformers.modeling_flash_attention_utils",),
        "Models with different flash-attention implementations get each other's kernels.",
    ),
    Shim(
        "transformers.shared_tokenizer",
        ("transformers.tokenization_utils_base",),
        "A shared tokenizer applies another call's truncation, padding, token splitting, side, language or task.",
    ),
    Shim(
        "transformers.generation_config",
        ("transformers.generation.configuration_utils", "transformers.modeling_utils"),
        "A request generates with what another has since stored in the model's generation config.",
    ),
    Shim(
        "transformers.shared_processor",
        ("transformers.processing_utils",),
        "A processor that keeps a call's values on itself, as VibeVoice's does, answers with another call's.",
    ),
    Shim(
        "transformers.chat_template",
        ("transformers.utils.chat_template_utils",),
        "Threads that render the same chat template get each other's assistant masks, even with separate tokenizers.",
        releases={"transformers.utils.chat_template_utils": "-5.24"},
    ),
    Shim(
        "transformers.shared_model",
        ("transformers.modeling_utils",),
        "A call that writes to the model or its config, as dynamic RoPE does, changes other threads' results.",
    ),
    Shim(
        "transformers.paged_attention",
        ("transformers.generation.continuous_batching.continuous_api",),
        "A continuous-batching manager switches the model to paged attention, and other threads' forwards fail.",
        releases={"transformers.generation.continuous_batching.continuous_api": "4.57-"},
    ),
    Shim(
        "transformers.shared_pipeline",
        ("transformers.pipelines.base",),
        "A pipeline that keeps a request's values on itself answers with another request's.",
    ),
    Shim(
        "transformers.feature_size",
        (
            "transformers.models.dia.feature_extraction_dia",
            "transformers.models.speecht5.feature_extraction_speecht5",
            "transformers.models.speecht5.processing_speecht5",
        ),
        "A call of a Dia or SpeechT5 feature extractor changes its feature_size, and other threads' calls fail.",
    ),
    Shim(
        "transformers.lilt_config",
        ("transformers.models.lilt.modeling_lilt",),
        "LiLT models built at once from one config get layers of the wrong size, and leave the config shrunk.",
    ),
    Shim(
        "transformers.sequence_bias",
        ("transformers.generation.logits_process",),
        "A shared sequence-bias or bad-words processor lets a banned token through while it is first used.",
    ),
    Shim(
        "transformers.training_arguments",
        ("transformers.training_args",),
        "TrainingArguments made in two threads reset accelerate's state under each other: AttributeError.",
    ),
    Shim(
        "transformers.trainer",
        ("transformers.trainer",),
        "A Trainer crashes when another thread makes TrainingArguments, or takes another's precision and steps.",
    ),
)
