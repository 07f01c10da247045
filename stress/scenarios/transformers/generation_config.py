"""Two requests each store a length in the model's generation config, and then both generate with the later one."""

import threading
from functools import partial

from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_llama, token_ids


def scenario(trial: Trial) -> None:
    model, ids, both = tiny_llama(), token_ids(0), threading.Barrier(2)
    model.generation_config.eos_token_id = None

    def request(length: int) -> None:
        model.generation_config.max_new_tokens = length
        both.wait()
        trial.expect_equal(model.generate(ids).shape[1] - ids.shape[1], length, "a request got another's length")

    trial.together(partial(request, 1), partial(request, 2))
