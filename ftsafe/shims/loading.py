"""What the loading shims of accelerate, transformers, peft and diffusers have in common: each has its own copies."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from ftsafe.core.patch import Function, Patch
from ftsafe.core.scope.confine import confine
from ftsafe.core.scope.stand_ins import uncovered
from ftsafe.scopes.default_dtype import private_default_dtype, warm_device_constructors


def confine_empty_weights(patch: Patch, module: ModuleType, name: str) -> None:
    """Confine a copy of accelerate's `init_on_device`, which replaces `Module` methods and torch's factories."""
    confine(patch, module, name, "register_parameter", "register_buffer", "setattr", prepare=warm_device_constructors)


def clean_init_table(module: ModuleType) -> None:
    """`TORCH_INIT_FUNCTIONS` means the real initialisers, but captures stand-ins if imported during a load."""
    table = getattr(module, "TORCH_INIT_FUNCTIONS", {})
    table.update({name: uncovered(function) for name, function in table.items()})


def dtype_scope(is_left_to_upstream: Callable[[], bool]) -> AbstractContextManager[None]:
    return nullcontext() if is_left_to_upstream() else private_default_dtype()


def with_private_dtype(is_left_to_upstream: Callable[[], bool] = lambda: False) -> Callable[[Function], Function]:
    """Decorate a loader that sets the default dtype and later sets it back."""

    def decorate(stock: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            with dtype_scope(is_left_to_upstream):
                return stock(*args, **kwargs)

        return load

    return decorate
