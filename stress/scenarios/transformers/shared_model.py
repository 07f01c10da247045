"""With dynamic or long RoPE, a short request resets the frequencies that a long one has just chosen."""

import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ftsafe.stress import Trial
from ftsafe.stress.models import token_ids
from ftsafe.stress.scenarios._sharing import rope_llama


def scenario(trial: Trial) -> None:
    for kind in ("dynamic", "longrope"):
        _interrupt_a_long_request(trial, rope_llama(kind).requires_grad_(False))


def _interrupt_a_long_request(trial: Trial, model: Any) -> None:
    rotary = model.model.rotary_emb
    long_alone, short_alone = model(token_ids(0, 48)).logits, model(token_ids(1)).logits
    short_frequencies = rotary.inv_freq.clone()
    others: list[threading.Thread] = []

    def short_request() -> None:
        trial.expect_equal(model(token_ids(1)).logits, short_alone, "the short request has wrong logits")

    class AfterTheUpdate(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not others and not torch.equal(rotary.inv_freq, short_frequencies):
                others.append(trial.interject(short_request))
            return function(*args, **(kwargs or {}))

    with AfterTheUpdate():
        logits = model(token_ids(0, 48)).logits
    for other in others:  # none where dynamic RoPE never resets, as in 5.0 to 5.3
        other.join()
    trial.expect_equal(logits, long_alone, "the long request has wrong logits")
