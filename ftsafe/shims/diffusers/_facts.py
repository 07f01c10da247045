"""What is known of diffusers' models and pipelines, for `_models.facts`."""

from collections.abc import Iterator
from typing import Any

from ftsafe._models import facts
from ftsafe._models.facts import Options, differs


def _rescales_lora(model: Any, entry: str, options: Options) -> Iterator[str]:
    for name, value in options.items():
        if name.endswith("attention_kwargs") and isinstance(value, dict) and differs(dict.get(value, "scale"), 1):
            yield f"{name}['scale'] rescales the LoRA layers"
    if differs(options.get("lora_scale"), 1):
        yield "lora_scale rescales the text encoder's LoRA layers"


def _hooks_on(module: Any) -> list[Any]:
    return list(getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values())


facts.indirect_writes.append(_rescales_lora)
facts.hook_finders.append(_hooks_on)
facts.hook_writes.append(lambda hook: getattr(hook, "_is_stateful", False))
facts.pipelines.update(("DiffusionPipeline", "ModularPipeline"))
facts.pipeline_helpers.update(("SchedulerMixin", "BaseGuidance"))
facts.changes["diffusers"] = (
    r"(en|dis)able_\w+|(un)?fuse_\w+|(un)?load_(lora|ip_adapter|textual_inversion|attn_procs|components)\w*"
    r"|(add|set|delete)_adapters?|(re)?set_(attention|attn|default_attn|use)_\w+|set_(ip_adapter_scale|lora_device)"
    r"|dequantize|remove_all_hooks|reset_device_map|update_components|compile_repeated_blocks"
)
