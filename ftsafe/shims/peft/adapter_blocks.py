"""`disable_adapter()` and its kin switch the shared layers for a block. Other threads' calls wait for its end."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from ftsafe._overrides.settings import in_order
from ftsafe._patching.patch import Function, Patch
from ftsafe.shims._sharing import alone_in


def apply(module: ModuleType, patch: Patch) -> None:
    if module.__name__ == "peft.helpers":
        for name in ("rescale_adapter_scale", "disable_input_dtype_casting"):
            patch.redirect_context(module, name, partial(_alone, name))
    else:
        owner = module.PeftModel if module.__name__ == "peft.peft_model" else module.PeftMixedModel
        patch.wrap(owner, "disable_adapter", partial(_alone, "disable_adapter"))


def _alone(name: str, switch: Function) -> Function:
    @contextmanager
    def switch_alone(model: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        # Two tasks of one event loop cannot wait for each other, and may leave their blocks in either order.
        with (
            alone_in(model, what=f"{name}()") as claim,
            in_order(claim, id(model), object(), lambda: switch(model, *args, **kwargs)) as value,
        ):
            yield value

    def choose(model: Any, *args: Any, **kwargs: Any) -> Any:
        return (switch if is_dynamo_compiling() else switch_alone)(model, *args, **kwargs)

    return choose
