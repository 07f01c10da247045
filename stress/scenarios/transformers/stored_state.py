"""A model that no list names keeps a call's state on a layer: RecurrentGemma continues another request's sequence."""

from typing import Any

import torch
from transformers import RecurrentGemmaConfig, RecurrentGemmaForCausalLM

from ftsafe.stress import Trial
from ftsafe.stress.models import VOCABULARY, token_ids
from ftsafe.stress.scenarios._sharing import interrupted

SHIMS = ["transformers.shared_model"]


def scenario(trial: Trial) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "lru_width": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = RecurrentGemmaConfig(vocab_size=VOCABULARY, num_hidden_layers=3, w_init_variance_scale=1.0, **sizes)
    model = RecurrentGemmaForCausalLM(config).eval()

    def scores(seed: int) -> Any:
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(token_ids(seed), min_new_tokens=3, max_new_tokens=3, **options).logits

    alone = scores(0)
    with interrupted(trial, model.model.layers[0], lambda: scores(1), at_call=2):
        trial.expect_equal(scores(0), alone, "generation went on from another request's recurrent state")
