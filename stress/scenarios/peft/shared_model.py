"""A request that names its adapter with `adapter_names` is answered with another request's."""

import peft  # noqa: F401

from ftsafe.stress import Trial
from ftsafe.stress.models import token_ids
from ftsafe.stress.scenarios._sharing import ADAPTERS, interrupted, tiny_lora


def scenario(trial: Trial) -> None:
    model, ids = tiny_lora().requires_grad_(False), token_ids(0)
    plain_alone, named_alone = model(ids).logits, model(ids, adapter_names=[ADAPTERS[1]]).logits

    def plain_request() -> None:
        trial.expect_equal(model(ids).logits, plain_alone, "a plain request got another request's adapter")

    with interrupted(trial, model.lm_head, plain_request):
        trial.expect_equal(model(ids, adapter_names=[ADAPTERS[1]]).logits, named_alone, "a named request is wrong")
    with interrupted(trial, model.lm_head, plain_request):
        model.generate(ids, adapter_names=[ADAPTERS[1]], max_new_tokens=2)
