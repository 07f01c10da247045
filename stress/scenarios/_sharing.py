"""What the sharing scenarios have in common: tiny objects to share, and a way to interrupt a call."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ftsafe.stress.models import tiny_llama
from ftsafe.stress.trial import Job, Trial

WORDS = "the quick brown fox jumps over a lazy dog"
ADAPTERS = ("legal", "medical")


@contextmanager
def interrupted(trial: Trial, layer: Any, job: Job, *, at_call: int = 1) -> Iterator[None]:
    """Let another thread run `job` when this one reaches `layer` for the `at_call`th time."""
    me, calls, others = threading.get_ident(), [], []

    def interrupt(*_: object) -> None:
        if threading.get_ident() == me:
            calls.append(True)
            if len(calls) == at_call:
                others.append(trial.interject(job))

    with layer.register_forward_pre_hook(interrupt):
        yield
        others[0].join()


def word_backend() -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<unk>", "</s>", "eng", "fra", *WORDS.split()]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return backend


def word_tokenizer(kind: Any = None) -> Any:
    from transformers import PreTrainedTokenizerFast

    tokens = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>"}
    return (kind or PreTrainedTokenizerFast)(tokenizer_object=word_backend(), **tokens)


def tiny_lora() -> Any:
    from peft import LoraConfig, get_peft_model

    def config() -> Any:
        return LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")

    model = get_peft_model(tiny_llama(), config(), adapter_name=ADAPTERS[0])
    model.add_adapter(ADAPTERS[1], config())
    return model.eval()


def rope_llama(kind: str) -> Any:
    """Return a Llama that rescales its rotary frequencies for inputs of more than 16 tokens."""
    rope: dict[str, Any] = {"rope_type": kind, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 16}
    return tiny_llama(max_position_embeddings=16, rope_scaling=rope)


def diffusion_pipeline(unet: Any) -> Any:
    from diffusers import DDPMPipeline, DDPMScheduler

    pipeline = DDPMPipeline(unet, DDPMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline: Any, steps: int) -> Any:
    generator = torch.Generator().manual_seed(steps)
    return torch.from_numpy(pipeline(num_inference_steps=steps, generator=generator, output_type="np").images)
