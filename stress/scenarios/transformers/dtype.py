"""from_pretrained and from_config in one dtype change the dtype of every other thread's tensors and models."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from ftsafe.stress import Trial
from ftsafe.stress.models import llama_config, tiny_llama
from ftsafe.stress.scenarios._loading import loading_in_another_thread


def scenario(trial: Trial) -> None:
    tiny_llama().save_pretrained(trial.folder)

    def load(dtype: Any) -> Any:
        return LlamaForCausalLM.from_pretrained(trial.folder, dtype=dtype)

    def build(dtype: Any) -> Any:
        return AutoModelForCausalLM.from_config(llama_config(), dtype=dtype)

    def check(make: Callable[[Any], Any]) -> None:
        def make_in(dtype: Any) -> None:
            trial.expect_equal({p.dtype for p in make(dtype).parameters()}, {dtype}, "a model has another dtype")

        with loading_in_another_thread(trial, LlamaMLP, lambda: make_in(torch.bfloat16)):
            trial.expect_equal(torch.ones(1).dtype, torch.float32, "a bystander's tensor has the loader's dtype")
            make_in(torch.float64)
        trial.expect_equal(torch.get_default_dtype(), torch.float32, "the default dtype was left changed")

    check(load)
    check(build)
