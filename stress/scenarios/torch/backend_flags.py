"""Every thread gets the flags of an sdpa_kernel or cudnn.flags block, and overlapping blocks leave one on."""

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

    query = torch.randn(2, 2, 40, 32)
    attend = partial(torch.nn.functional.scaled_dot_product_attention, query, query, query)
    alone = attend()
    with trial.beside(math):
        trial.expect_equal(attend(), alone, "a bystander's attention ran on another thread's kernel")

    class Exported(torch.nn.Module):
        def forward(self, value: torch.Tensor) -> torch.Tensor:
            trial.expect(not torch.backends.mkldnn.enabled, "an export did not get its own flags")
            trial.interject(lambda: trial.expect(torch.backends.mkldnn.enabled, "an export turned oneDNN off")).join()
            return value + 1

    torch.export.export(Exported(), (query,))
