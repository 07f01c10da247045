"""What is known of peft's models, for `_models.facts`."""

from typing import Any

from ftsafe._models import facts
from ftsafe._models.facts import KnownStore, Options, never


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


facts.stores += [
    # Every `generate` swaps these methods, but they behave otherwise than the originals only with a learnt prompt.
    KnownStore("generate", "prepare_inputs_for_generation", matters=_learns_prompts),
    KnownStore("generate", "_prepare_encoder_decoder_kwargs_for_generation", matters=_learns_prompts),
    *(KnownStore(f"{name}Model", "", _routes_adapters) for name in ("Lora", "Road", "Glora")),
    *(KnownStore(name, "", _unmerges) for name in ("unmerge", "_unmerge")),
    # Every call stores an equal value.
    KnownStore("PeftModelForCausalLM", "generation_config", matters=never),
    KnownStore("get_delta_weight", "", matters=never),
    KnownStore("", "_dora_cache", matters=never),
]
facts.changes["peft"] = (
    r"(add|add_weighted|load|set|delete|inject|merge|unmerge)_adapter|(en|dis)able_adapter_layers|enable_adapters"
    r"|merge_and_unload|unload|merge|unmerge|update_layer|set_requires_grad|set_scale"
)


def _is_active(modules: list[Any], adapter_name: Any, *more: Any, **options: Any) -> bool:
    """The choice may still freeze or thaw weights, which no call's result depends on."""
    choices = [
        vars(each)[name] for each in modules for name in ("_active_adapter", "active_adapter") if name in vars(each)
    ]
    is_merged = any(vars(each).get("merged_adapters") for each in modules)
    return (
        bool(choices)
        and not (more or options or is_merged)
        and all(each in (adapter_name, [adapter_name]) for each in choices)
    )


facts.is_so_already["set_adapter"] = _is_active
