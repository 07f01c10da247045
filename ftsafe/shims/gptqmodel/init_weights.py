"""A load replaces three of `torch.nn.init`'s functions with one that does nothing."""

from types import ModuleType

from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch


def apply(module: ModuleType, patch: Patch) -> None:
    make_request_local(patch, module, "suspend_hf_weight_init", "kaiming_uniform_", "uniform_", "normal_")
