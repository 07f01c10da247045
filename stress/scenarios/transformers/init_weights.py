"""Skipping or guarding initialisation in one thread leaves other threads' layers uninitialised."""

import torch
from transformers import modeling_utils

from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_llama
from ftsafe.stress.scenarios._loading import skips_initialisation
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    switches = getattr(modeling_utils, "init", modeling_utils)
    alone = tiny_llama().state_dict()

    def spares_loaded_weights() -> bool:
        weight = torch.zeros(4)
        weight._is_hf_initialized = True
        return not torch.nn.init.ones_(weight).any() or not torch.nn.init.normal_(weight.zero_()).any()

    with trial.beside(switches.no_init_weights):
        trial.expect_equal(tiny_llama().state_dict(), alone, "a bystander's seeded model has other weights")
    if hasattr(switches, "guard_torch_init_functions"):
        check_switch(trial, switches.guard_torch_init_functions, spares_loaded_weights, "guarded initialisers")
    check_switch(trial, switches.no_init_weights, skips_initialisation, "no initialisation")
