"""Sixteen threads load one checkpoint in different dtypes and move it to the GPU."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_llama
from ftsafe.stress.scenarios._gpu import gpu, hammer_against_serial

SHIMS = ["transformers.dtype", "transformers.tie_weights", "transformers.empty_weights", "transformers.init_weights"]
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def scenario(trial: Trial) -> None:
    device, _ = gpu(trial)
    tiny_llama(num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(trial.folder)

    def load(number: int) -> Any:
        model = AutoModelForCausalLM.from_pretrained(trial.folder, dtype=DTYPES[number % len(DTYPES)]).to(device)
        return {name: weight.cpu() for name, weight in model.state_dict().items()}

    hammer_against_serial(trial, device, load, "a model differs from one that was loaded alone")
