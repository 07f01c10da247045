"""One load's class patches end up in the models that other threads build."""

from importlib import import_module
from importlib.util import find_spec
from inspect import signature

from transformers.models.llama.modeling_llama import LlamaMLP

from ftsafe.stress import Trial
from ftsafe.stress.models import unseeded_llama
from ftsafe.stress.scenarios._switches import check_switch


class FusedMLP(LlamaMLP):
    pass


def scenario(trial: Trial) -> None:
    if not find_spec("transformers.monkey_patching"):
        trial.skip("this version has no class patches")
    patching = import_module("transformers.monkey_patching")

    def builds_fused() -> bool:
        # Unlike from_config, the constructor applies no patches of its own.
        return type(unseeded_llama().model.layers[0].mlp) is FusedMLP

    mapping = {"LlamaMLP": FusedMLP}
    if signature(patching.apply_patches).parameters:
        check_switch(trial, lambda: patching.apply_patches(mapping), builds_fused, "the patched class")
    else:
        patching.register_patch_mapping(mapping)
        try:
            with patching.apply_patches():
                pass
        except ModuleNotFoundError as error:  # some versions import every image processor here
            trial.skip(f"this version's class patches need {error.name}")
        check_switch(trial, patching.apply_patches, builds_fused, "the patched class")
