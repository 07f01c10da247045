"""While one thread builds a model on the meta device, the others get its parameters (4.x) or its linspace (5.x)."""

import torch
import transformers.modeling_utils
from transformers.integrations import accelerate

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._loading import builds_on_meta
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    def linspace_ignores_the_device() -> bool:
        with torch.device("meta"):
            return not torch.linspace(0, 1, 2).is_meta

    switches = getattr(transformers.modeling_utils, "init", None)
    if hasattr(accelerate, "init_on_device"):
        check_switch(trial, accelerate.init_empty_weights, builds_on_meta, "meta parameters")
    elif switch := getattr(switches, "meta_device_safe_creation_ops", None):
        check_switch(trial, switch, linspace_ignores_the_device, "the loader's linspace")
    else:
        trial.skip("this version replaces nothing to build on the meta device")
