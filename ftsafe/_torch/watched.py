"""What code that watches a program knows of torch's insides. It may start before torch does, so this imports none."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._sync.request import lookup

CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
MODULES = "torch.nn.modules.module"
CONVERT = "Module._apply"
LOAD_OWN_WEIGHTS = "Module._load_from_state_dict"
SWAP_WEIGHT = "torch.nn.utils._named_member_accessor", "swap_tensor"
COMPILED_MODULE = "OptimizedModule"
CONFIG_CLASSES = "torch.utils._config_module"
"""Where the classes of the compiler's config modules are. From torch 2.12 their values are each context's own."""

_FLAGS = {
    "float32_matmul_precision": "torch's float32 matmul precision",
    "deterministic_algorithms": "torch's use of deterministic algorithms",
    **{f"cudnn_{name}": f"torch.backends.cudnn.{name}" for name in ("enabled", "benchmark", "deterministic")},
    "cudnn_allow_tf32": "torch.backends.cudnn.allow_tf32",
    "mkldnn_enabled": "torch.backends.mkldnn.enabled",
    "nnpack_enabled": "torch's use of NNPACK",
}
DEFAULT_DTYPE = "torch's default dtype"
DTYPE_SETTING = "the default dtype"
"""Its name among a request's settings."""
SETTERS = {
    "_set_default_dtype": (DEFAULT_DTYPE, "get_default_dtype"),
    "_set_default_tensor_type": (DEFAULT_DTYPE, "get_default_dtype"),
    "set_anomaly_enabled": ("torch's anomaly detection", "is_anomaly_enabled"),
    **{f"_set_{name}": (label, f"_get_{name}") for name, label in _FLAGS.items()},
    **{
        f"_set_sdp_use_{kind}": (f"torch's use of the {kind} attention kernel", f"_get_{kind}_sdp_enabled")
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
}
"""For each of the extension's process-wide setters: what it sets, and its getter."""


def setting(getter: str) -> object:
    return getattr(sys.modules["torch"]._C, getter)()


def is_internal(module: str) -> bool:
    """Such as the compiler, which saves and restores process-wide state under a lock of its own."""
    return module.startswith(("torch._", "torch.export", "torch.fx", "torch.onnx"))


def is_tensor(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def describe(tensor: Any, name: str) -> Any:
    """Return a plain attribute of a tensor, such as its shape. No mode or subclass sees the question."""
    with sys.modules["torch"]._C.DisableTorchFunction():
        return None if name == "shape" and tensor.is_nested else getattr(tensor, name)


def is_list_of_layers(value: object) -> bool:
    nn = sys.modules.get("torch.nn")  # it may be half imported
    return issubclass(type(value), tuple(getattr(nn, name, ()) for name in ("ModuleList", "ModuleDict", "Sequential")))


def is_constant(value: object) -> bool:
    return type(value).__name__ in ("dtype", "device") and type(value).__module__ == "torch"


def tables_in(attributes: Mapping[str, Any]) -> Iterator[Any]:
    """Yield a module's parameters, buffers and children, given its `vars`."""
    return (table for name in (PARAMETERS, BUFFERS, CHILDREN) if isinstance(table := attributes.get(name), dict))


def weights_in(attributes: Mapping[str, Any]) -> dict[str, Any]:
    both = {**attributes.get(PARAMETERS, {}), **attributes.get(BUFFERS, {})}
    return {name: tensor for name, tensor in both.items() if tensor is not None}


def memory_of(tensor: Any) -> tuple[int, int, int] | None:
    """Return the addresses of a tensor's storage, of its first element, and past its last.

    No mode or subclass sees the questions, and no storage object is made: two threads that made one could crash.
    """
    torch = sys.modules["torch"]
    if not is_tensor(tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    with torch._C.DisableTorchFunction():
        try:
            if not tensor.numel() or not (start := tensor.data_ptr()):
                return None
            width, steps = tensor.element_size(), zip(tensor.shape, tensor.stride(), strict=True)
            length = 1 + sum((size - 1) * stride for size, stride in steps)
            return start - tensor.storage_offset() * width, start, start + length * width
        except RuntimeError as error:  # it has no storage of its own
            pass_on_interruption(error)
            return None


def is_same_view(first: Any, second: Any) -> bool:
    if (memory := memory_of(first)) is None or memory != memory_of(second):
        return False
    with sys.modules["torch"]._C.DisableTorchFunction():
        one, other = (
            (each.dtype, each.device, each.shape, each.stride(), each.is_conj(), each.is_neg())
            for each in (first, second)
        )
    return one == other


def layout_of(tensor: Any) -> object:
    with sys.modules["torch"]._C.DisableTorchFunction():
        return tensor.dtype, tensor.device


def is_on_meta(tensor: Any) -> bool:
    with sys.modules["torch"]._C.DisableTorchFunction():
        return bool(tensor.is_meta)


def draws_privately() -> bool:
    """Say whether the caller is inside `ftsafe.rng`, or has a view of its own, as the shims give `fork_rng`."""
    on_host = getattr(sys.modules.get("ftsafe._torch.shared_generators"), "on_host", None)
    if on_host is not None and on_host.own_view() is not on_host.common:
        return True
    kernels = sys.modules.get("ftsafe._torch.rng_kernels")
    return hasattr(kernels, "GENERATOR") and lookup(kernels.GENERATOR) is not None  # type: ignore[union-attr]
