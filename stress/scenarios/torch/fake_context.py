"""A fake kernel gets the context of another thread's kernel, and two that cross leave theirs behind."""

import torch
from torch._library.fake_impl import set_ctx_getter

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    check_switch(trial, lambda: set_ctx_getter(object), torch.library.get_ctx, "a fake kernel's context")
