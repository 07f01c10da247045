"""transformers 4's fx tracer replaces a model's cache classes for every thread, and for good if the trace fails."""

from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import torch
from transformers import GPT2Config, GPT2Model

from ftsafe.stress import Trial

SHIMS = ["torch.fx_trace"]


def scenario(trial: Trial) -> None:
    if find_spec("transformers.utils.fx") is None:
        trial.skip("this version has no fx tracer of its own")
    from transformers.utils.fx import HFTracer

    model = GPT2Model(GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=8)).eval()

    def cache_class() -> Any:
        return type(model(torch.tensor([[1]])).past_key_values)

    alone = cache_class()
    with trial.beside(lambda: HFTracer().patch_for_tracing(model)):
        trial.expect(cache_class() is alone, "a bystander got the tracer's cache class")
    with suppress(KeyError), HFTracer().patch_for_tracing(model):
        trial.expect(cache_class() is not alone, "the tracer did not get its own cache class")
        raise KeyError
    trial.expect(cache_class() is alone, "a failed trace left its cache class behind")
