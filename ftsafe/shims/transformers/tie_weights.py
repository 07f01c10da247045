"""While a model loads, `PreTrainedModel.tie_weights` does nothing, in every thread."""

from types import ModuleType

from ftsafe.core.errors import NotNeeded
from ftsafe.core.patch import Patch
from ftsafe.core.scope.confine import confine


def apply(module: ModuleType, patch: Patch) -> None:
    if not hasattr(module, "no_tie_weights"):
        raise NotNeeded("this version has no no_tie_weights")
    confine(patch, module, "no_tie_weights", "tie_weights")
