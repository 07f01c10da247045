"""The records of the shims for peft. They load with `import ftsafe.auto`, so nothing else belongs here."""

from ftsafe._patching.shim import Shim

SHIMS: tuple[Shim, ...] = (
    Shim(
        "peft.environment",
        ("peft.tuners.boft.layer",),
        "BOFT's copy of patch_environment leaks CC and CXX when two blocks overlap.",
    ),
    Shim(
        "peft.empty_weights",
        ("peft.utils.integrations",),
        "Loading an adapter with low_cpu_mem_usage gives every thread meta parameters.",
        "https://github.com/huggingface/peft/issues/3605",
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
        "peft.active_adapter",
        ("peft.tuners.tuners_utils",),
        "A request that has chosen an adapter is answered with the one that another request chose after it.",
    ),
    Shim(
        "peft.changes",
        ("peft.utils.save_and_load", "peft.utils.hotswap", "peft.tuners.tuners_utils"),
        "hotswap_adapter and its kin replace an adapter's weights in the middle of another thread's call.",
    ),
    Shim(
        "peft.dora_caching",
        ("peft.helpers",),
        "DoraCaching turns caching on for every thread, and overlapping blocks leave it on, with stale weights.",
        releases={"peft.helpers": "0.19-"},
    ),
    Shim(
        "peft.saved_config",
        ("peft.peft_model",),
        "Two saves of one adapter at once leave its config in inference mode.",
    ),
)
