"""What each torch function would have done if the default dtype were another.

The default is one C++ global, so a thread's own is emulated call by call. It matters in three ways:

- Factories use it outright. They get `dtype=` beforehand: running a random one twice would spend the generator.
- Constructors use it for Python floats.
- Pointwise ops use it when integers are promoted. They run again on inputs cast to it, because casting their
  float32 result would give other values (`arange(300) / 3` in bfloat16).
"""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from typing import Any

import torch

Function = Callable[..., Any]

_FACTORIES = {
    *("empty_strided", "empty_permuted", "eye", "scalar_tensor", "rand", "randn", "normal"),
    *("linspace", "logspace", "range", "fft_fftfreq", "fft_rfftfreq"),
    *(f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")),
}
# For each: the position and the keywords of the arguments that decide its dtype.
_CONSTRUCTORS = {
    "tensor": (slice(0, 1), ("data",)),
    "as_tensor": (slice(0, 1), ("data",)),
    "asarray": (slice(0, 1), ("obj",)),
    "full": (slice(1, 2), ("fill_value",)),
    "arange": (slice(0, 3), ("start", "end", "step")),
    "sparse_coo_tensor": (slice(1, 2), ("values",)),
}
_PROMOTING_WITHOUT_A_POINTWISE_TAG = {
    *("truediv", "rdiv", "floordiv", "mod", "divide", "true_divide", "floor_divide", "multiply", "subtract", "rsub"),
    *("logsumexp", "cumulative_trapezoid", "trapezoid", "trapz", "pairwise_distance", "cov", "corrcoef"),
    *("tanhshrink", "softsign", "clip", "angle", "sigmoid", "tanh", "mvlgamma", "polygamma"),
}
_COMPLEX = {torch.float16: torch.complex32, torch.float32: torch.complex64, torch.float64: torch.complex128}


def is_indifferent(name: str) -> bool:
    """Say whether the default cannot matter to a property or an in-place op: two in three of a constructor's calls."""
    return name in ("__get__", "__set__") or (name[-1:] == "_" and name[-2:] != "__")


def call_under(dtype: Any, process_default: Any, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if kwargs.get("dtype") is not None or kwargs.get("out") is not None or not _is_torchs_own(function):
        return function(*args, **kwargs)
    if name in ("empty", "zeros", "ones"):  # every layer calls these, and they take only sizes
        return function(*args, **{**kwargs, "dtype": dtype})
    if name in _FACTORIES:
        arguments = (*args, *kwargs.values())
        if name == "normal" and any(isinstance(argument, torch.Tensor) for argument in arguments):
            return function(*args, **kwargs)
        is_complex = any(isinstance(argument, complex) for argument in arguments)
        return function(*args, **{**kwargs, "dtype": _complex(dtype) if is_complex else dtype})

    result = function(*args, **kwargs)
    if not isinstance(result, torch.Tensor) or not _is_inexact(result.dtype):
        return result
    if name in _CONSTRUCTORS:
        if any(isinstance(argument, torch.dtype) for argument in args):
            return result
        positions, keywords = _CONSTRUCTORS[name]
        data = [*args[positions], *(kwargs[keyword] for keyword in keywords if keyword in kwargs)]
        wanted = dtype if name == "arange" else _inferred(data, dtype, is_one_value=name == "full")
        return result if wanted in (None, result.dtype) else function(*args, **{**kwargs, "dtype": wanted})
    if result.dtype is process_default and _promotes_integers(name):
        return _promoted(dtype, name, function, args, kwargs, result)
    return result


def _is_torchs_own(function: Function) -> bool:
    """A custom op may share a name with one of torch's, and follow other rules."""
    module = getattr(function, "__module__", None) or "torch"
    return module in ("torch", "torch._ops.aten") or (module[:6] == "torch." and module[:10] != "torch._ops")


def _inferred(data: list[Any], dtype: Any, *, is_one_value: bool) -> Any:
    """Return the dtype that torch would infer for `data`, or None if the default plays no part."""
    if is_one_value:  # passed as a Scalar, which forgets where the number came from
        if isinstance(data[0], complex):
            return torch.complex128 if dtype is torch.float64 else torch.complex64
        return dtype
    leaves = {(type(leaf), getattr(leaf, "dtype", None)): leaf for leaf in _leaves(data)}.values()
    own = [getattr(leaf, "dtype", None) for leaf in leaves]
    if not any(kind is None and isinstance(leaf, float | complex) for leaf, kind in zip(leaves, own, strict=True)):
        return None
    return reduce(torch.promote_types, [_dtype_of(leaf, dtype) for leaf in leaves])


def _dtype_of(leaf: Any, default: Any) -> Any:
    if not hasattr(leaf, "dtype") and isinstance(leaf, float | complex):
        return _complex(default) if isinstance(leaf, complex) else default
    return leaf.dtype if isinstance(leaf, torch.Tensor) else torch.as_tensor(leaf, device="cpu").dtype


def _leaves(data: Any) -> Iterator[Any]:
    if hasattr(data, "dtype") or not hasattr(data, "__len__"):
        yield data
    elif len(data) == 0:
        yield 0.0  # an empty list takes the default
    else:
        for item in data:
            yield from _leaves(item)


def _promoted(dtype: Any, name: str, function: Function, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    tensors = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, torch.Tensor)]
    if not tensors or any(_is_inexact(tensor.dtype) or tensor.is_quantized for tensor in tensors):
        return result
    if name == "where":  # its condition must stay boolean, and it only picks values
        return _picked(dtype, function, args, kwargs, result.device)

    def cast(argument: Any) -> Any:
        return argument.to(dtype) if isinstance(argument, torch.Tensor) else argument

    return function(*map(cast, args), **{keyword: cast(value) for keyword, value in kwargs.items()})


def _picked(dtype: Any, where: Function, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
    is_method = not getattr(where, "__module__", None)  # Tensor.where takes its condition second

    def cast(value: Any, is_condition: bool) -> Any:
        return value if is_condition else torch.as_tensor(value, dtype=dtype, device=device)

    return where(
        *(cast(value, position == is_method) for position, value in enumerate(args)),
        **{keyword: cast(value, keyword == "condition") for keyword, value in kwargs.items()},
    )


@cache
def _promotes_integers(name: str) -> bool:
    bare = name.strip("_")
    for candidate in (bare, bare[1:]) if name.startswith("__r") else (bare,):
        if candidate in _PROMOTING_WITHOUT_A_POINTWISE_TAG or candidate.startswith(("special_", "arc")):
            return True
        packet = getattr(torch.ops.aten, candidate, None)
        if any(
            torch.Tag.pointwise in getattr(packet, overload).tags for overload in getattr(packet, "overloads", list)()
        ):
            return True
    return False


def _is_inexact(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def _complex(dtype: Any) -> Any:
    return _COMPLEX.get(dtype, torch.complex64)
