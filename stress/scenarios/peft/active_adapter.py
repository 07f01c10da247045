"""Two requests each call `set_adapter` and then the model, and both get the later adapter."""

import threading
from functools import partial

from ftsafe.stress import Trial
from ftsafe.stress.models import token_ids
from ftsafe.stress.scenarios._sharing import ADAPTERS, tiny_lora

SHIMS = ["peft.active_adapter", "torch.changes"]


def scenario(trial: Trial) -> None:
    model, ids, both = tiny_lora(), token_ids(0), threading.Barrier(2)
    alone = {name: (model.set_adapter(name), model(ids).logits)[1] for name in ADAPTERS}

    def request(name: str) -> None:
        model.set_adapter(name)
        both.wait()
        trial.expect_equal(model(ids).logits, alone[name], "a request got another's adapter")

    trial.together(*(partial(request, name) for name in ADAPTERS))
