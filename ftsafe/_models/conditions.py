"""What is known about the libraries beyond their stores.

A store that is not listed here makes the first call of its kind run alone, to see whether it happens. So a gap in this
file costs some parallelism and never a result. `option_writes` and `hook_writes` are for code that `stores` cannot
reach from the model.
Nothing here may depend on what the call itself writes: another thread may be asking, half way through it. An option
can be any object, such as a tensor of scales, so its value is read only through `is` and `_differs`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

from ftsafe._models.stores import Store, reach

Options = Mapping[str, Any]
Condition = Callable[[Any, Options], object]

_WRITING_OPTIONS = frozenset(
    {"is_causal", "adapter_names", "alora_offsets", "task_ids", "debug_io"}
    | {"attention_kwargs", "cross_attention_kwargs", "joint_attention_kwargs"}
)


_RARE = {"dynamic_rope_update", "_dynamic_frequency_update", "make_weights", "set_shift_and_window_size"}
kept_per_call: set[str] = set()
"""The attributes of which a shim gives each call its own."""


def is_rare(store: Store) -> bool:
    """Say whether a store happens only for unusual sizes, and relies on nothing that the call has read before.

    It is enough to stop the call that makes one: the next need not take a turn.
    """
    return store.module.startswith("transformers.") and not _RARE.isdisjoint(store.function.split("."))


def needs_no_barrier(store: Store) -> bool:
    """peft swaps methods in every `generate`, but they are used only where the prediction gives the call a turn."""
    return condition_of(store) in (None, _learns_prompts if store.module.startswith("peft.") else None)


def may_write(options: Options) -> bool:
    """Say, quickly, whether these keyword arguments could make a `forward` write."""
    for name, value in options.items():
        if value is not None and (name in _WRITING_OPTIONS or (name[:7] == "output_" and value is not False)):
            return True
    return False


def condition_of(store: Store) -> Condition | None:
    """Return the test of whether `store` happens in a call, or None if it is known to do no harm."""
    function = store.function.split(".")
    for known_function, attribute, condition in _CONDITIONS:
        if known_function in ("", *function) and attribute in ("", store.path[-1]):
            return condition
    return always


def always(module: Any, options: Options) -> bool:
    return True


def _differs(value: object, *defaults: object) -> bool:
    """Say whether an option may be other than None and `defaults`, without running any code of its own."""
    return value is not None and not (type(value) in (bool, int, float, str) and value in defaults)


def _setting(model: Any, options: Options, name: str) -> Any:
    """Return a generation setting, wherever the caller or the model gives it."""
    configs = options.get("generation_config"), getattr(model, "generation_config", None)
    values = options.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def _rescales_rope(rotary: Any, options: Options) -> bool:
    kinds = str(getattr(rotary, "rope_type", "dynamic"))  # a name, or a dict of them by layer type
    return "dynamic" in kinds or "longrope" in kinds


def _overrides_causality(model: Any, options: Options) -> bool:
    return options.get("is_causal") is not None


def _infers_problem_type(model: Any, options: Options) -> bool:
    return options.get("labels") is not None and _has("config", "problem_type")(model, options) is None


def _captures_outputs(model: Any, options: Options) -> bool:
    names = [f"output_{kind}" for kind in ("attentions", *(getattr(model, "_can_record_outputs", None) or ()))]
    return any(
        _differs(_setting(model, options, name), False) or _has("config", name)(model, options) for name in names
    )


def _has(*path: str) -> Condition:
    return lambda module, options: reduce(lambda owner, name: getattr(owner, name, None), path, module)


def _uses_flash_attention(attention: Any, options: Options) -> bool:
    return "flash" in str(_has("config", "_attn_implementation")(attention, options))


def _has_yet_to_choose_compiling(model: Any, options: Options) -> bool:
    return _has("config", "reference_compile")(model, options) is not False


def _aligns_tokens(model: Any, options: Options) -> bool:
    return _differs(_setting(model, options, "return_token_timestamps"), False)


def _switches_experts(model: Any, options: Options) -> bool:
    """Off the CPU, `generate` decodes with batched_mm in place of grouped_mm, so it may be either just now."""
    config = _has("config")(model, options)
    configs = config, *(getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
    kinds = {str(getattr(each, "_experts_implementation", None)) for each in configs}
    return not kinds.isdisjoint({"grouped_mm", "batched_mm"}) and str(getattr(model, "device", None)) != "cpu"


def _keeps_cache(model: Any, options: Options) -> bool:
    return _differs(_setting(model, options, "cache_implementation"), "dynamic", "offloaded", "quantized")


def _adapter_configs(model: Any) -> list[Any]:
    return list(getattr(model, "peft_config", {}).values())


def _learns_prompts(model: Any, options: Options) -> bool:
    return any(getattr(config, "is_prompt_learning", False) for config in _adapter_configs(model))


def _routes_adapters(model: Any, options: Options) -> bool:
    return any(options.get(name) is not None for name in ("adapter_names", "alora_offsets")) or any(
        getattr(config, "alora_invocation_tokens", None) for config in _adapter_configs(model)
    )


def _unmerges(layer: Any, options: Options) -> bool:
    return bool(getattr(layer, "merged_adapters", True) and getattr(layer, "_disable_adapters", True))


# (a part of the function's qualified name, the attribute stored, when it happens); "" matches any.
_CONDITIONS: list[tuple[str, str, Condition | None]] = [
    ("longrope_frequency_update", "long_inv_freq", None),  # every call would store the same
    ("dynamic_rope_update", "", _rescales_rope),
    ("_dynamic_frequency_update", "", _rescales_rope),
    ("merge_with_config_defaults", "is_causal", _overrides_causality),
    ("check_model_inputs", "is_causal", _overrides_causality),
    ("check_model_inputs", "forward", _captures_outputs),
    ("", "_method_signature_cache", None),  # sentence-transformers': every call would store the same
    ("", "problem_type", _infers_problem_type),
    ("_get_cache", "_cache", _keeps_cache),
    ("_prepare_cache_for_generation", "_cache", _keeps_cache),
    ("CLIPAttention", "is_causal", _uses_flash_attention),
    *((f"{prefix}Stack", "embed_tokens", _has("model_parallel")) for prefix in ("T5", "MT5")),
    *((f"{prefix}ForConditionalGeneration", "lm_head", _has("model_parallel")) for prefix in ("T5", "MT5")),
    ("WhisperGenerationMixin", "_attn_implementation", _aligns_tokens),
    ("set_experts_implementation", "", _switches_experts),
    ("ModernBertModel", "_attn_implementation", _captures_outputs),
    ("_maybe_set_compile", "reference_compile", _has_yet_to_choose_compiling),
    ("save_attention_map", "", _has("save_attention")),
    ("save_attn_gradients", "", _has("save_attention")),
    ("generate", "prepare_inputs_for_generation", _learns_prompts),
    ("generate", "_prepare_encoder_decoder_kwargs_for_generation", _learns_prompts),
    ("LoraModel", "", _routes_adapters),
    ("RoadModel", "", _routes_adapters),
    ("GloraModel", "", _routes_adapters),
    ("unmerge", "", _unmerges),
    ("_unmerge", "", _unmerges),
    # Every call stores an equal value, or the value is only a hint, or the library has a lock of its own.
    ("PeftModelForCausalLM", "generation_config", None),
    ("GenerationMixin", "generation_config", None),
    ("GenerationMixin", "cache_implementation", None),
    ("get_delta_weight", "data", None),
    ("_preprocess_accelerate", "io_same_device", None),
    ("", "_dora_cache", None),
    ("get_compiled_call", "", None),
    ("", "_previous_max_cache_length", None),
    ("install_all_output_capturing_hooks", "", None),
    ("install_output_capuring_hook", "", None),
    ("Pipeline", "call_count", None),
]


def option_writes(model: Any, entry: str, options: Options) -> Iterator[str]:
    """Yield the writes that helper objects make to the model on behalf of this call."""
    if entry == "generate_batch":
        yield "continuous batching switches the config's attention implementation"
    if entry == "generate":
        if _setting(model, options, "assistant_early_exit") is not None:
            yield "assistant_early_exit lowers config.num_hidden_layers"
        if isinstance(speculation := _setting(model, options, "speculation_type"), str) and speculation == "dflash":
            yield "dflash speculation replaces the norm of the input embeddings"
        if options.get("assistant_tokenizer") is not None:
            yield "an assistant with its own tokenizer has its embeddings replaced"
    for name, value in options.items():
        if name.endswith("attention_kwargs") and isinstance(value, dict) and _differs(dict.get(value, "scale"), 1):
            yield f"{name}['scale'] rescales the LoRA layers"
    if _differs(options.get("lora_scale"), 1):
        yield "lora_scale rescales the text encoder's LoRA layers"
    if _differs(options.get("debug_io"), False):
        yield "debug_io wraps every forward"


def hooks_on(module: Any) -> list[Any]:
    """Return the accelerate and diffusers hooks that have replaced the module's `forward`."""
    state = vars(module)
    hooks = [state.get("_hf_hook"), *getattr(state.get("_diffusers_hook"), "hooks", {}).copy().values()]
    for hook in hooks:  # grows by the parts of each SequentialHook
        hooks += getattr(hook, "hooks", ())
    return [hook for hook in hooks if hook is not None]


def hook_writes(hook: Any) -> bool:
    kind: Any = type(hook)
    if kind.__name__ == "AlignDevicesHook":
        return bool(hook.offload)
    return (
        any(word in kind.__name__ for word in ("Offload", "Casting"))
        or bool(getattr(hook, "_is_stateful", False))
        or any(reach(kind, method).stores for method in ("pre_forward", "new_forward", "post_forward"))
    )
