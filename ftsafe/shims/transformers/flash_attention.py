"""The chosen flash-attention kernels sit in module globals, set one by one and then read back."""

from types import ModuleType
from typing import Any

import torch

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._sync.lock import EXCLUSIVE, Lock

_choosing = Lock("the flash-attention kernels")


def apply(module: ModuleType, patch: Patch) -> None:
    name = "lazy_import_flash_attention"
    expect(module, name, "_flash_fn")
    patch.wrap(module, name, _alone)


def _alone(stock: Function) -> Function:
    def choose_kernels(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return stock(*args, **kwargs)
        with _choosing.hold(EXCLUSIVE, "lazy_import_flash_attention()"):
            return stock(*args, **kwargs)

    return choose_kernels
