"""A video autoencoder keeps the last frames of each chunk on itself, so two decodes mix their videos."""

from typing import Any

import torch
from diffusers import AutoencoderKLWan

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._sharing import interrupted


def scenario(trial: Trial) -> None:
    torch.manual_seed(0)
    autoencoder = AutoencoderKLWan(base_dim=4, z_dim=2, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[False])
    autoencoder.eval().requires_grad_(False)
    videos = torch.randn(2, 1, 2, 3, 2, 2)

    def decode(number: int) -> Any:
        return autoencoder.decode(videos[number]).sample

    alone = decode(0)
    with interrupted(trial, autoencoder.decoder, lambda: decode(1), at_call=2):
        trial.expect_equal(decode(0), alone, "a video has another's frames")
