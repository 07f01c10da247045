"""A tensor that is initialised beside one of GPTQModel's loads is left as it was."""

import torch
from gptqmodel.utils.hf import suspend_hf_weight_init

from ftsafe.stress import Trial

SHIMS = ["gptqmodel.init_weights", "transformers.init_weights"]


def scenario(trial: Trial) -> None:
    def is_initialised() -> bool:
        torch.nn.init.uniform_(tensor := torch.zeros(4), 1, 2)
        return bool(tensor.all())

    with trial.beside(suspend_hf_weight_init, lambda: trial.expect(not is_initialised(), "the load initialises")):
        trial.expect(is_initialised(), "a bystander's weights were not initialised")
    trial.expect(is_initialised(), "initialisation stays off")
