"""Two threads that make a lazy module's first call both initialise it, each over the other's weights."""

from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._sync.object_locks import locked
from ftsafe._torch.eager import never_compiled, unless_compiling


def apply(torch: ModuleType, patch: Patch) -> None:
    mixin = torch.nn.modules.lazy.LazyModuleMixin
    expect(mixin, "_infer_parameters", "initialize_parameters", "_initialize_hook")
    # Redirected, since each lazy module holds the bound method as its hook.
    patch.redirect(mixin, "_infer_parameters", unless_compiling(_once))
    never_compiled(mixin._infer_parameters)


def _once(stock: Function) -> Function:
    def infer_parameters(self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        with locked(module, what="a lazy module's first call"):
            if hasattr(module, "_initialize_hook"):  # the thread that initialised it has removed this
                stock(self, module, *args, **kwargs)

    return infer_parameters
