"""Loaders build a model under `torch.set_default_dtype`, which is process-wide.

Under DeepSpeed ZeRO-3 construction is left to upstream: DeepSpeed replaces torch's factories itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe.shims._loading import dtype_scope, with_private_dtype


def apply(module: ModuleType, patch: Patch) -> None:
    def is_zero3() -> bool:
        return bool(module.is_deepspeed_zero3_enabled())

    def privately(stock: Function) -> Function:
        @contextmanager
        def local_torch_dtype(*args: Any, **kwargs: Any) -> Iterator[None]:
            with dtype_scope(is_zero3), stock(*args, **kwargs):
                yield

        return local_torch_dtype

    if hasattr(module, "local_torch_dtype"):
        expect(module, "local_torch_dtype", "set_default_dtype")
        patch.redirect_context(module, "local_torch_dtype", privately)
        return
    expect(module.PreTrainedModel, "_set_default_dtype", "set_default_dtype")
    for name in ("from_pretrained", "_from_config"):
        patch.redirect(module.PreTrainedModel, name, with_private_dtype(is_zero3))
