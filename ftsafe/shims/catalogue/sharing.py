from ftsafe.core.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "tokenizers.already_borrowed",
        ("tokenizers",),
        'Before 0.23, a decode beside an encode on one tokenizer raises "Already borrowed".',
    ),
    Shim(
        "transformers.shared_tokenizer",
        ("transformers.tokenization_utils_base",),
        "A shared tokenizer applies another call's truncation, padding, special-token splitting or target language.",
    ),
    Shim(
        "transformers.chat_template",
        ("transformers.utils.chat_template_utils",),
        "Threads that render the same chat template get each other's assistant masks, even with separate tokenizers.",
    ),
    Shim(
        "transformers.shared_model",
        ("transformers.modeling_utils",),
        "A call that writes to the model or its config, as dynamic RoPE does, changes other threads' results.",
    ),
    Shim(
        "transformers.shared_pipeline",
        ("transformers.pipelines.base",),
        "A pipeline that keeps a request's values on itself answers with another request's.",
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
        "peft.shared_model",
        ("peft.tuners.tuners_utils", "peft.peft_model", "peft.mixed_model"),
        "A call with adapter_names is answered with another request's adapter.",
    ),
    Shim(
        "peft.adapter_blocks",
        ("peft.peft_model", "peft.mixed_model", "peft.helpers"),
        "disable_adapter() and rescale_adapter_scale() also switch the adapter for every other thread.",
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
)
