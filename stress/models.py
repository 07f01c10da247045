"""Tiny models for scenarios, built from a seed so that nothing is downloaded."""

from typing import Any

import torch

VOCABULARY = 128


def llama_config(**overrides: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
        "initializer_range": 0.3,  # large, so that a wrong mask or adapter changes the chosen tokens
        "pad_token_id": 0,
        "eos_token_id": None,
    }
    return transformers.LlamaConfig(**(settings | overrides))


def tiny_llama(**overrides: Any) -> Any:
    from transformers import LlamaForCausalLM

    config = llama_config(**overrides)
    torch.manual_seed(0)
    return LlamaForCausalLM(config).eval()


def unseeded_llama(**overrides: Any) -> Any:
    """For threads that build at once and do not look at the weights: seeding would be a race of its own."""
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM(llama_config(**overrides)).eval()


def tiny_unet() -> Any:
    import diffusers

    diffusers.logging.set_verbosity_error()
    torch.manual_seed(0)
    return diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ).eval()


def token_ids(seed: int, length: int = 8) -> Any:
    return torch.randint(1, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(seed))
