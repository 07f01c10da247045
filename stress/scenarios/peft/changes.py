"""An adapter's weights are replaced between two layers of another thread's call."""

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict

from ftsafe.stress import Trial
from ftsafe.stress.models import token_ids
from ftsafe.stress.scenarios._sharing import ADAPTERS, interrupted, tiny_lora


def scenario(trial: Trial) -> None:
    model, ids = tiny_lora(), token_ids(0)
    before, old = model(ids).logits, get_peft_model_state_dict(model, adapter_name=ADAPTERS[0])
    new = {name: torch.zeros_like(weight) for name, weight in old.items()}
    with interrupted(trial, model.model.model.layers[1], lambda: set_peft_model_state_dict(model, new, ADAPTERS[0])):
        trial.expect_equal(model(ids).logits, before, "a call got some layers of each adapter")
    trial.expect(not torch.equal(model(ids).logits, before), "the change never happened")
