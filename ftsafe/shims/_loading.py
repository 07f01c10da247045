"""What the loading shims of accelerate, transformers, peft and diffusers have in common: each has its own copies."""

from types import ModuleType
from typing import Any

from ftsafe._overrides.proxies import unproxied
from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Function, Patch
from ftsafe._torch.default_dtype import private_default_dtype, warm_device_constructors


def make_empty_weights_local(patch: Patch, module: ModuleType, name: str) -> None:
    """For a copy of accelerate's `init_on_device`, which replaces `Module` methods and torch's factories."""
    make_request_local(
        patch, module, name, "register_parameter", "register_buffer", "setattr", prepare=warm_device_constructors
    )


def clean_init_table(module: ModuleType) -> None:
    """`TORCH_INIT_FUNCTIONS` means the real initialisers, but captures proxys if imported during a load."""
    table = getattr(module, "TORCH_INIT_FUNCTIONS", {})
    table.update({name: unproxied(function) for name, function in table.items()})


def with_private_dtype(stock: Function) -> Function:
    """Decorate a loader that sets the default dtype and later sets it back."""

    def load(*args: Any, **kwargs: Any) -> Any:
        with private_default_dtype():
            return stock(*args, **kwargs)

    return load
