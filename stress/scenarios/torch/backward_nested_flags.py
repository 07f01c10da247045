"""A recomputation that enters `sdpa_kernel` must not wait for the block that its own caller is in."""

import threading
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ftsafe.stress import Trial
from ftsafe.stress.trial import PATIENCE

SHIMS = ["torch.backend_flags"]


def scenario(trial: Trial) -> None:
    inputs, entered = torch.ones(4).to(trial.device()).requires_grad_(), []

    def step(values: Any) -> Any:
        watchdog = threading.Timer(10 * PATIENCE, trial.expect, [False, "the block waited for its own caller"])
        watchdog.start()
        with sdpa_kernel(SDPBackend.MATH):
            watchdog.cancel()
            entered.append(torch.backends.cuda.flash_sdp_enabled())
            return values * values

    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
        checkpoint(step, inputs, use_reentrant=False).sum().backward()
    trial.expect_equal((entered, inputs.grad.tolist()), ([False, False], [2] * 4), "the recomputation went wrong")
