"""`functional_call` puts other weights into a module for the length of a call, so it holds that module alone.

Such calls then take turns, and a library model's other calls wait for them. A plain module's do only once it has been
named in `exclusive`, since until then nothing intercepts them.
"""

from types import ModuleType
from typing import Any

from ftsafe._overrides.propagation import propagation_hooks
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._torch import names
from ftsafe._torch.eager import unless_compiling
from ftsafe.shims._sharing import alone_in


def apply(torch: ModuleType, patch: Patch) -> None:
    expect(torch.nn.utils.stateless, names.FUNCTIONAL_CALL, names.SWAP_WEIGHTS)
    patch.on_undo(propagation_hooks.use())  # an optimiser's inner loop may make a call in every step
    patch.redirect(torch.nn.utils.stateless, names.FUNCTIONAL_CALL, unless_compiling(_alone))


def _alone(stock: Function) -> Function:
    def functional_call(module: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(module, "named_modules"):  # torch has its own error for that
            return stock(module, *args, **kwargs)
        with alone_in(module, what="functional_call()"):
            return stock(module, *args, **kwargs)

    return functional_call
