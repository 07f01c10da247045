"""One thread's DoraCaching block makes other threads compute with cached, stale DoRA weights."""

import peft
import torch
from peft import helpers

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    if not hasattr(helpers, "DoraCaching"):
        trial.skip("this version has no DoraCaching")

    def caches() -> bool:
        config = peft.LoraConfig(target_modules=["0"], use_dora=True, init_lora_weights=False)
        model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config).eval()
        model(torch.ones(1, 4))
        return any(getattr(module, "_dora_cache", None) for module in model.modules())

    check_switch(trial, helpers.DoraCaching, caches, "DoRA caching")
