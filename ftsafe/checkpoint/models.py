"""What a model has beyond its state dict: the ties that its loader restores, and its config."""

import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ftsafe._torch import names
from ftsafe.checkpoint.aliases import identity_of, is_a
from ftsafe.checkpoint.staging import STEM


class Model:
    def __init__(self, module: Any) -> None:
        self._module = module = _unwrapped(module)
        self._is_transformers = is_a(module, "transformers.modeling_utils", "PreTrainedModel")
        self._is_diffusers = is_a(module, "diffusers.models.modeling_utils", "ModelMixin")
        self._has_config = hasattr(getattr(module, "config", None), "save_pretrained")
        if (self._has_config or self._is_diffusers) and any(map(_is_adapter, module.modules())):
            raise ValueError(
                "the model has PEFT adapters, under names that from_pretrained would not load: merge them into it, "
                "save them with save_pretrained, or pass its state_dict()"
            )
        self.stem = "diffusion_pytorch_model" if self._is_diffusers else STEM

        wrapped = module.state_dict()
        state = {_plain_name(name): tensor for name, tensor in wrapped.items()}
        if len(state) < len(wrapped):
            raise ValueError("two of the model's names differ only by a wrapper's prefix: pass its state_dict()")
        declared = [(_plain_name(target), _plain_name(source), part) for target, source, part in self._declared_ties()]
        ties = {
            target: source for target, source, _ in declared if target != source and {target, source} <= state.keys()
        }
        broken = [tie for tie in ties.items() if identity_of(state[tie[0]]) != identity_of(state[tie[1]])]
        self._unties = bool(broken) and self._must_untie(*broken[0])
        unsure = {target for target, _, part in declared if _ties_its_own_way(part) or _ties_its_own_way(module)}
        self.restored = frozenset(() if broken else ties.keys() - ties.values() - unsure)
        """The names that the loader ties to another, which is stored."""
        self.state = dict(sorted(state.items(), key=lambda item: item[0] in self.restored))
        """Those come last, so that each has an earlier alias."""
        self.buffers = frozenset(_plain_name(name) for name, _ in module.named_buffers(remove_duplicate=False))

    def write_config(self, folder: Path) -> None:
        """Write what from_pretrained reads beside the weights. The model's own config stays as it is."""
        module = self._module
        if self._is_diffusers:
            module.save_config(folder)
        elif self._is_transformers:
            config = copy.deepcopy(module.config)
            config.architectures = [type(module).__name__.removeprefix("FSDP")]  # fully_shard renames the class
            config.dtype = module.dtype
            for each in _with_sub_configs(config) if self._unties else ():
                each.tie_word_embeddings = False
            if module._auto_class is not None:  # its code is not in the library
                sys.modules["transformers.dynamic_module_utils"].custom_object_save(module, folder, config)
            config.save_pretrained(folder)
            if module.can_generate():
                module.generation_config.save_pretrained(folder)
        elif self._has_config:
            copy.deepcopy(module.config).save_pretrained(folder)

    def _declared_ties(self) -> Iterator[tuple[str, str, Any]]:
        """Yield the target's name, the source's and the declaring module, for the parts that the config describes."""
        if not self._is_transformers:
            return
        configs = list(_with_sub_configs(self._module.config))
        for prefix, part in self._module.named_modules():
            if is_a(part, "transformers.modeling_utils", "PreTrainedModel") and any(part.config is c for c in configs):
                for target, source in _ties_of(part).items():
                    yield f"{prefix}.{target}".lstrip("."), f"{prefix}.{source}".lstrip("."), part

    def _must_untie(self, target: str, source: str) -> bool:
        """The config asks for a tie that the model lacks, and transformers 4 would put the source in both places."""
        if not any(getattr(each, "is_encoder_decoder", False) for each in _with_sub_configs(self._module.config)):
            return True
        if _is_transformers_5(self._module):  # which ties only equal values
            return False
        raise ValueError(  # in T5 and its like the setting also scales the output, so it is not ours to change
            f"the config ties {target!r} to {source!r} and the model does not, so from_pretrained would lose the "
            "first: call tie_weights(), or set config.tie_word_embeddings to False"
        )


def _ties_of(model: Any) -> dict[str, str]:
    if _is_transformers_5(model):
        return dict(model.get_expanded_tied_weights_keys())
    # transformers 4 lists only targets, and the one tie that it is sure to restore is the head's.
    is_asked_for = getattr(model.config.get_text_config(decoder=True), "tie_word_embeddings", True)
    if not is_asked_for or (head := model.get_output_embeddings()) is None:
        return {}
    weights = {id(module): f"{name}.weight" for name, module in model.named_modules()}
    target, source = weights.get(id(head)), weights.get(id(model.get_input_embeddings()))
    return {target: source} if target and source else {}


def _ties_its_own_way(model: Any) -> bool:
    """A loader builds a new instance, and we know what it then does only where the code is the library's."""
    return "_tied_weights_keys" in vars(model) or type(model).tie_weights.__module__ != "transformers.modeling_utils"


def _is_transformers_5(model: Any) -> bool:
    return hasattr(model, "get_expanded_tied_weights_keys")


def _with_sub_configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if hasattr(sub_config := getattr(config, name, None), "sub_configs"):
            yield from _with_sub_configs(sub_config)


def _is_adapter(module: Any) -> bool:
    return is_a(module, "peft.peft_model", "PeftModel") or is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _unwrapped(module: Any) -> Any:
    is_parallel = isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
    inner = "module" if is_parallel else names.COMPILED_CHILD
    has_its_own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]  # as a subclass may
    if has_its_own or [name for name, _ in module.named_children()] != [inner]:
        return module
    return _unwrapped(module.get_submodule(inner))


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in names.WRAPPED_CHILDREN)
