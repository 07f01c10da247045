"""Module flags tell nested constructors that a quantized or ZeRO-3 model is being built, in every thread."""

from types import ModuleType

from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Patch


def apply(module: ModuleType, patch: Patch) -> None:
    make_request_local(patch, module, "set_quantized_state", "_is_quantized")
    make_request_local(patch, module, "set_zero3_state", "_is_ds_init_called")
    if hasattr(module, "prevent_arange_dtype_change"):
        make_request_local(patch, module, "prevent_arange_dtype_change", "zero_wrapper_for_fp_tensor_constructor")
