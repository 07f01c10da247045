"""Turning off checkpointing's early stop in one thread turns it off for all."""

from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    def recomputes_to_the_end() -> bool:
        ends = []

        def function(x: Any) -> Any:
            y = x.sin()
            ends.append(True)
            return y

        checkpoint(function, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
        return len(ends) == 2

    check_switch(trial, partial(set_checkpoint_early_stop, False), recomputes_to_the_end, "full recomputation")
    trial.crossed(allow_mutation_on_saved_tensors, allow_mutation_on_saved_tensors)  # stock: "cannot be nested"
