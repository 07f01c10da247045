"""While a function is compiled, torch.cuda.set_rng_state does nothing on any thread, so checkpoints get other masks."""

from typing import Any

import torch
from torch._functorch.aot_autograd import aot_function

from ftsafe.stress import Trial

SHIMS = ["torch.generator_rewinds"]


def scenario(trial: Trial) -> None:
    def is_heard() -> bool:
        try:
            torch.cuda.set_rng_state(None)  # refused before any GPU is needed
        except AttributeError:
            return True
        return False

    heard_by_the_compiler: list[bool] = []

    def traced(value: Any) -> Any:
        heard_by_the_compiler.append(is_heard())
        trial.interject(lambda: trial.expect(is_heard(), "a bystander's set_rng_state did nothing")).join()
        return value + 1

    aot_function(traced, lambda graph, _: graph)(torch.ones(1))
    trial.expect(not heard_by_the_compiler[0], "the compiler did not get its own set_rng_state")
