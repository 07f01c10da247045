"""Two `Module.to` calls at once each free the storage that the other is still converting.

Each module is locked while it is converted. Locks are taken from parent to child, so they cannot form a cycle.
"""

from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._sync.object_locks import locked
from ftsafe._torch import names
from ftsafe._torch.eager import unless_compiling


def apply(torch: ModuleType, patch: Patch) -> None:
    expect(torch.nn.Module, names.CONVERT, names.PARAMETERS, "children")
    patch.wrap(torch.nn.Module, names.CONVERT, unless_compiling(_alone))


def _alone(stock: Function) -> Function:
    def convert(module: Any, *args: Any, **kwargs: Any) -> Any:
        with locked(module, what="Module.to()"):
            return stock(module, *args, **kwargs)

    return convert
