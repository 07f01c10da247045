"""While a model loads, `PreTrainedModel.tie_weights` does nothing, in every thread."""

from types import ModuleType

from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch


def apply(module: ModuleType, patch: Patch) -> None:
    make_request_local(patch, module, "no_tie_weights", "tie_weights")
