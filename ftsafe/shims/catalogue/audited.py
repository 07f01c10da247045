from ftsafe.core.shim import Shim

SHIMS: tuple[Shim, ...] = (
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
        "peft.dora_caching",
        ("peft.helpers",),
        "DoraCaching turns caching on for every thread, and overlapping blocks leave it on, with stale weights.",
    ),
    Shim(
        "peft.saved_config",
        ("peft.peft_model",),
        "Two saves of one adapter at once leave its config in inference mode.",
    ),
)
