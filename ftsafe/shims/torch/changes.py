"""A change of weights, dtype, mode or adapter goes from layer to layer, so a call beside it gets some of each.

The methods are those that each library's `_facts` names, since the libraries' models are modules too.
"""

import sys
from types import ModuleType

from ftsafe._patching.patch import Patch
from ftsafe.shims._sharing import hold_change_of_argument, hold_changes

_FUNCTIONS = {
    "torch.nn.utils.parametrize": ("register_parametrization", "remove_parametrizations"),
    "torch.nn.utils.weight_norm": ("weight_norm", "remove_weight_norm"),
    "torch.nn.utils.spectral_norm": ("spectral_norm", "remove_spectral_norm"),
}
_PRUNING = (
    "l1_unstructured",
    "ln_structured",
    "random_unstructured",
    "random_structured",
    "custom_from_mask",
    "remove",
)


def apply(module: ModuleType, patch: Patch) -> None:
    if module.__name__ == "torch":
        hold_changes(patch, module.nn.Module)
        for name, functions in _FUNCTIONS.items():
            hold_change_of_argument(patch, sys.modules[name], *functions)
    else:
        hold_change_of_argument(patch, module, *_PRUNING)
