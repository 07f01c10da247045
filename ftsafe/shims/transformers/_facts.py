"""What is known of transformers' models, for `_models.facts`."""

from collections.abc import Iterator
from typing import Any

from ftsafe._code.reach import called_by_name
from ftsafe._models import facts
from ftsafe._models.facts import KnownStore, Options, differs, has, never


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
    return options.get("labels") is not None and has("config", "problem_type")(model, options) is None


def _captures_outputs(model: Any, options: Options) -> bool:
    names = [f"output_{kind}" for kind in ("attentions", *(getattr(model, "_can_record_outputs", None) or ()))]
    return any(differs(_setting(model, options, name), False) or has("config", name)(model, options) for name in names)


def _uses_flash_attention(attention: Any, options: Options) -> bool:
    return "flash" in str(has("config", "_attn_implementation")(attention, options))


def _has_yet_to_choose_compiling(model: Any, options: Options) -> bool:
    return has("config", "reference_compile")(model, options) is not False


def _aligns_tokens(model: Any, options: Options) -> bool:
    return differs(_setting(model, options, "return_token_timestamps"), False)


def _switches_experts(model: Any, options: Options) -> bool:
    """Off the CPU, `generate` decodes with batched_mm in place of grouped_mm, so it may be either just now."""
    config = has("config")(model, options)
    configs = config, *(getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
    kinds = {str(getattr(each, "_experts_implementation", None)) for each in configs}
    return not kinds.isdisjoint({"grouped_mm", "batched_mm"}) and str(getattr(model, "device", None)) != "cpu"


def _keeps_cache(model: Any, options: Options) -> bool:
    return differs(_setting(model, options, "cache_implementation"), "dynamic", "offloaded", "quantized")


def _is_paged(model: Any, options: Options) -> bool:
    return isinstance(cache := _setting(model, options, "cache_implementation"), str) and cache == "paged"


def _indirect_writes(model: Any, entry: str, options: Options) -> Iterator[str]:
    if entry == "generate_batch":
        yield "continuous batching switches the config's attention implementation"
    if entry == "generate":
        if _setting(model, options, "assistant_early_exit") is not None:
            yield "assistant_early_exit lowers config.num_hidden_layers"
        if isinstance(speculation := _setting(model, options, "speculation_type"), str) and speculation == "dflash":
            yield "dflash speculation replaces the norm of the input embeddings"
        if options.get("assistant_tokenizer") is not None:
            yield "an assistant with its own tokenizer has its embeddings replaced"
    if differs(options.get("debug_io"), False):
        yield "debug_io wraps every forward"


facts.stores += [
    KnownStore("longrope_frequency_update", "long_inv_freq", matters=never),  # every call would store the same
    KnownStore("dynamic_rope_update", "", _rescales_rope, is_rare=True),
    KnownStore("_dynamic_frequency_update", "", _rescales_rope, is_rare=True),
    KnownStore("make_weights", "", is_rare=True),
    KnownStore("set_shift_and_window_size", "", is_rare=True),
    KnownStore("", "rope_deltas", is_rare=True),  # the shim gives each call its own, unless it is compiled
    KnownStore("merge_with_config_defaults", "is_causal", _overrides_causality),
    KnownStore("check_model_inputs", "is_causal", _overrides_causality),
    KnownStore("check_model_inputs", "forward", _captures_outputs),
    KnownStore("", "problem_type", _infers_problem_type),
    KnownStore("_get_cache", "_cache", _keeps_cache),
    KnownStore("_prepare_cache_for_generation", "_cache", _keeps_cache),
    KnownStore("init_continuous_batching", "", _is_paged),
    KnownStore("CLIPAttention", "is_causal", _uses_flash_attention),
    *(KnownStore(f"{prefix}Stack", "embed_tokens", has("model_parallel")) for prefix in ("T5", "MT5")),
    *(KnownStore(f"{prefix}ForConditionalGeneration", "lm_head", has("model_parallel")) for prefix in ("T5", "MT5")),
    KnownStore("WhisperGenerationMixin", "_attn_implementation", _aligns_tokens),
    KnownStore("set_experts_implementation", "", _switches_experts),
    KnownStore("ModernBertModel", "_attn_implementation", _captures_outputs),
    KnownStore("_maybe_set_compile", "reference_compile", _has_yet_to_choose_compiling),
    KnownStore("save_attention_map", "", has("save_attention")),
    KnownStore("save_attn_gradients", "", has("save_attention")),
    # Every call stores an equal value, or the value is only a hint, or the library has a lock of its own.
    KnownStore("GenerationMixin", "generation_config", matters=never),
    KnownStore("GenerationMixin", "cache_implementation", matters=never),
    KnownStore("_preprocess_accelerate", "io_same_device", matters=never),
    KnownStore("get_compiled_call", "", matters=never),
    KnownStore("", "_previous_max_cache_length", matters=never),
    KnownStore("install_all_output_capturing_hooks", "", matters=never),
    KnownStore("install_output_capuring_hook", "", matters=never),
    KnownStore("Pipeline", "call_count", matters=never),
]
facts.indirect_writes.append(_indirect_writes)
facts.options_by_class["GenerationConfig"] = "generation_config"
facts.options_with_models.add("assistant_model")
facts.made_for_each_call.update(("transformers.cache_utils", "transformers.utils.generic.ModelOutput"))
_TOKENIZING = ("utils", "utils_base", "utils_fast", "utils_tokenizers", "python")  # which has a shim of its own
facts.made_for_each_call.update(f"transformers.tokenization_{name}" for name in _TOKENIZING)
facts.pipelines.add("Pipeline")
facts.configs.update(("PretrainedConfig", "PreTrainedConfig"))
facts.tokenizers.add("PreTrainedTokenizerBase")
facts.only_functions.add("_create_func_module.<locals>.Func")  # from `kernels`, as for the rotary embedding
facts.not_parts.update(("PreTrainedTokenizerBase", "ProcessorMixin", "ContinuousBatchingManager"))
called_by_name["generate"] = "_sample", "_beam_search", "_assisted_decoding"
facts.changes["transformers"] = (
    r"(add|load|set|delete|enable|disable)_adapters?|enable_peft_hotswap|resize_(token|position)_embeddings"
    r"|set_((attn|experts)_implementation|(input|output)_embeddings|encoder|decoder|use_kernels)|reset_kernels"
    r"|(gradient|activation)_checkpointing_(en|dis)able|(en|dis)able_input_require_grads"
    r"|tie_weights|init_weights|dequantize|prune_heads|freeze_(feature_)?encoder"
)
