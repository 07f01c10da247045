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


def tiny_qwen_vl() -> Any:
    from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

    text = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    rope = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}, "initializer_range": 0.5}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
    tokens = {"image_token_id": 30, "vision_start_token_id": 29, "video_token_id": 28}
    torch.manual_seed(0)
    config = Qwen2VLConfig(text_config={**text, **heads, **rope}, vision_config=vision, **tokens)
    return Qwen2VLForConditionalGeneration(config).eval()


def describe(model: Any, patches: int) -> Any:
    """Return the logits of what `tiny_qwen_vl` says about an image that is `patches` wide and high."""
    import transformers

    ids = torch.tensor([[3, 29, *[30] * (patches**2 // 4), 4]])
    image = {"pixel_values": torch.ones(patches**2, 24), "image_grid_thw": torch.tensor([[1, patches, patches]])}
    types = {} if transformers.__version__.startswith("4.") else {"mm_token_type_ids": (ids == 30).int()}
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(ids, do_sample=False, **image, **types, **options).logits)
