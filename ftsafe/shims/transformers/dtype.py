"""Loaders build a model under `torch.set_default_dtype`, which is process-wide."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._torch.default_dtype import private_default_dtype
from ftsafe.shims._loading import with_private_dtype


def apply(module: ModuleType, patch: Patch) -> None:
    def privately(stock: Function) -> Function:
        @contextmanager
        def local_torch_dtype(*args: Any, **kwargs: Any) -> Iterator[None]:
            with private_default_dtype(), stock(*args, **kwargs):
                yield

        return local_torch_dtype

    if hasattr(module, "local_torch_dtype"):
        expect(module, "local_torch_dtype", "set_default_dtype")
        patch.redirect_context(module, "local_torch_dtype", privately)
        return
    expect(module.PreTrainedModel, "_set_default_dtype", "set_default_dtype")
    for name in ("from_pretrained", "_from_config"):
        patch.redirect(module.PreTrainedModel, name, with_private_dtype)
