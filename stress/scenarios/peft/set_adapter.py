"""Requests that call `set_adapter` and then the model get each other's adapter. `per_thread` gives each its own."""

import threading

import peft  # noqa: F401

import ftsafe
from ftsafe.stress import Trial
from ftsafe.stress.models import token_ids
from ftsafe.stress.scenarios._sharing import ADAPTERS, tiny_lora

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    shared, ids = tiny_lora(), token_ids(0)
    alone = {}
    for name in ADAPTERS:
        shared.set_adapter(name)
        alone[name] = shared(ids).logits
    both_have_chosen = threading.Barrier(2)

    def request(name: str) -> None:
        model = ftsafe.per_thread(shared).get() if trial.shimmed else shared
        model.set_adapter(name)
        both_have_chosen.wait()
        trial.expect_equal(model(ids).logits, alone[name], "a request got the other's adapter")

    trial.together(lambda: request(ADAPTERS[0]), lambda: request(ADAPTERS[1]))
