"""`disable_adapter()` and `rescale_adapter_scale()` also switch the adapter for every other thread."""

from peft.helpers import rescale_adapter_scale

from ftsafe.stress import Trial
from ftsafe.stress.models import token_ids
from ftsafe.stress.scenarios._sharing import tiny_lora


def scenario(trial: Trial) -> None:
    model, ids = tiny_lora(), token_ids(0)
    alone = model(ids).logits

    for block in (model.disable_adapter, lambda: rescale_adapter_scale(model, 0.5)):
        with block():
            switched = model(ids).logits
        with block():
            other = trial.interject(lambda: trial.expect_equal(model(ids).logits, alone, "a bystander was switched"))
            trial.expect_equal(model(ids).logits, switched, "the owner was not switched")
        other.join()
