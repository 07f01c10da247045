"""A mode that one task leaves on changes the next task's result. Opt in with DevicePool."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import ftsafe
from ftsafe.stress import Trial

SHIMS: list[str] = []


def scenario(trial: Trial) -> None:
    def describe_a_product() -> object:
        product = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
        return product.dtype, product.device, product.requires_grad

    for leave_on in (
        partial(torch.set_autocast_enabled, "cpu", True),
        partial(torch.set_default_device, "meta"),
        partial(torch.set_grad_enabled, False),
    ):
        with ftsafe.DevicePool({"cpu": 1}) if trial.shimmed else ThreadPoolExecutor(1) as pool:
            pool.submit(leave_on).result()
            got = pool.submit(describe_a_product).result()
        trial.expect(got == describe_a_product(), "a task ran in the mode that the last one left on")
