"""transformers 4 keeps a call's hidden states and static cache on the model, where other calls add to them."""

from typing import Any

import transformers

from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_llama, token_ids
from ftsafe.stress.scenarios._sharing import interrupted

SHIMS = ["transformers.shared_model"]


def scenario(trial: Trial) -> None:
    if not transformers.__version__.startswith("4."):
        trial.skip("transformers 5 keeps both for each call")
    model = tiny_llama().requires_grad_(False)

    def hidden_states() -> Any:
        return model(token_ids(0), output_hidden_states=True).hidden_states

    def generate(seed: int) -> Any:
        return model.generate(token_ids(seed), max_new_tokens=8, do_sample=False, cache_implementation="static")

    states_alone, tokens_alone = hidden_states(), generate(0)
    with interrupted(trial, model.model.layers[1], lambda: model(token_ids(1))):
        trial.expect_equal(hidden_states(), states_alone, "another call's hidden states were captured")
    with interrupted(trial, model.model.layers[0], lambda: generate(1), at_call=2):
        trial.expect_equal(generate(0), tokens_alone, "another call overwrote the static cache")
