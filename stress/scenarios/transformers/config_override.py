"""An early-exit assistant, or `is_causal=False`, writes the shared config, and a plain forward obeys it."""

import torch

from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_llama, token_ids
from ftsafe.stress.scenarios._sharing import interrupted

SHIMS = ["transformers.shared_model"]


def scenario(trial: Trial) -> None:
    model, ids = tiny_llama().requires_grad_(False), token_ids(0)
    mask = torch.ones_like(ids)
    alone = model(ids, attention_mask=mask).logits

    def plain_forward() -> None:
        trial.expect_equal(model(ids, attention_mask=mask).logits, alone, "a plain forward obeyed another's option")

    def exit_early() -> None:
        model.generate(ids, max_new_tokens=4, do_sample=False, assistant_early_exit=1)

    try:
        exit_early()
    except TypeError:
        trial.skip("in this version assistant_early_exit fails on one thread too")
    with interrupted(trial, model.model.layers[0], plain_forward):
        exit_early()
    with interrupted(trial, model.model.layers[0], plain_forward):
        model(ids, attention_mask=mask, is_causal=False)
    plain_forward()
