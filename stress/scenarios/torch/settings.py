"""Two requests each seed, set the default dtype and hook a layer. Each then gets the other's."""

import random
import threading
from collections.abc import Callable
from functools import partial

import numpy
import torch

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    layer, both = torch.nn.Identity(), threading.Barrier(2)

    def request(seed: int, dtype: torch.dtype, meet: Callable[[], object]) -> list[object]:
        random.seed(seed)
        numpy.random.seed(seed)
        torch.manual_seed(seed)
        torch.set_default_dtype(dtype)
        with layer.register_forward_hook(lambda _, __, output: output + seed):
            meet()
            seen: list[object] = [random.random(), numpy.random.rand(), layer(torch.rand(2))]
            meet()
        return seen

    def check(want: object, seed: int, dtype: torch.dtype) -> None:
        trial.expect_equal(request(seed, dtype, both.wait), want, "a request got another's seed, dtype or hook")

    wishes = [(1, torch.float64), (2, torch.bfloat16)]
    trial.together(*[partial(check, request(*wish, int), *wish) for wish in wishes])
    torch.set_default_dtype(torch.float32)
