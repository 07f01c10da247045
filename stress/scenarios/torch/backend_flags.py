"""Overlapping sdpa_kernel, cudnn.flags or detect_anomaly blocks get each other's setting, and leave one on."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ftsafe.stress import Trial
from ftsafe.stress.trial import Block


def scenario(trial: Trial) -> None:
    warnings.simplefilter("ignore")

    def check(first: Block, second: Block, read: Callable[[], object]) -> None:
        def view_of(block: Block) -> Callable[[], None]:
            with block():
                alone = read()
            return lambda: trial.expect_equal(read(), alone, "a block got another thread's setting")

        original = read()
        trial.crossed(first, second, view_of(first), view_of(second))
        trial.expect_equal(read(), original, "a setting was left changed")

    math, flash = partial(sdpa_kernel, SDPBackend.MATH), partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)
    cudnn_off = partial(torch.backends.cudnn.flags, enabled=False)
    check(math, flash, lambda: (torch.backends.cuda.math_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()))
    check(cudnn_off, cudnn_off, lambda: torch.backends.cudnn.enabled)
    check(torch.autograd.detect_anomaly, torch.autograd.detect_anomaly, torch.is_anomaly_enabled)
