"""Loading a diffusers model in one dtype changes the dtype of every other thread's tensors."""

import torch
from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D

from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_unet
from ftsafe.stress.scenarios._loading import loading_in_another_thread


def scenario(trial: Trial) -> None:
    model = tiny_unet()
    model.save_pretrained(trial.folder)
    expected = model.to(torch.bfloat16).state_dict()

    def load() -> None:
        loaded = UNet2DModel.from_pretrained(trial.folder, torch_dtype=torch.bfloat16)
        trial.expect_equal(loaded.state_dict(), expected, "the loader's weights are wrong")

    with loading_in_another_thread(trial, ResnetBlock2D, load):
        trial.expect_equal(torch.ones(1).dtype, torch.float32, "a bystander's tensor has the loader's dtype")
