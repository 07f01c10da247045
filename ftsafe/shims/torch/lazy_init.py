"""Two threads that make a lazy module's first call both initialise it, each over the other's weights."""

from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._sync.object_locks import locked
from ftsafe._torch import names
from ftsafe._torch.eager import never_compiled, unless_compiling


def apply(torch: ModuleType, patch: Patch) -> None:
    mixin = torch.nn.modules.lazy.LazyModuleMixin
    expect(mixin, names.INFER_PARAMETERS, "initialize_parameters", names.LAZY_HOOK)
    # Redirected, since each lazy module holds the bound method as its hook.
    patch.redirect(mixin, names.INFER_PARAMETERS, unless_compiling(_once))
    never_compiled(getattr(mixin, names.INFER_PARAMETERS))


def _once(stock: Function) -> Function:
    def infer_parameters(self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        with locked(module, what="a lazy module's first call"):
            if hasattr(module, names.LAZY_HOOK):  # the thread that initialised it has removed this
                stock(self, module, *args, **kwargs)

    return infer_parameters
