"""Threads that call from_pretrained together get wrong dtypes and untied or empty weights, with no error."""

import torch
from transformers import LlamaForCausalLM

from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_llama

SHIMS = ["transformers.dtype", "transformers.tie_weights", "transformers.empty_weights", "transformers.init_weights"]
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def scenario(trial: Trial) -> None:
    tiny_llama(tie_word_embeddings=True).save_pretrained(trial.folder)
    alone = [LlamaForCausalLM.from_pretrained(trial.folder, dtype=dtype).state_dict() for dtype in DTYPES]

    def load(number: int) -> None:
        model = LlamaForCausalLM.from_pretrained(trial.folder, dtype=DTYPES[number % 4])
        trial.expect(model.lm_head.weight is model.model.embed_tokens.weight, "the head is untied")
        trial.expect_equal(model.state_dict(), alone[number % 4], "the weights differ from a load made alone")

    trial.hammer(load)
    load(0)
