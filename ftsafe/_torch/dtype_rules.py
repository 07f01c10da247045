"""What each torch function would have done if the default dtype were another.

The default is one C++ global, so a request's own is emulated call by call. It matters in three ways:

- Factories use it outright. They get `dtype=` beforehand: running a random one twice would spend the generator.
- Constructors use it for Python floats.
- Other ops use it when integers are promoted. They run again on inputs cast to it, because casting their float32
  result would give other values (`arange(300) / 3` in bfloat16). Comparisons with a Python float are made in it too.

An op is known by its name in ATen, whether it is called as a function, a method, an operator or through `torch.ops`.
"""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ftsafe._process.interrupts import pass_on_interruption

Function = Callable[..., Any]

# For each: the position and the keywords of the arguments that decide its dtype.
_CONSTRUCTORS = {
    **dict.fromkeys(("tensor", "as_tensor"), (slice(0, 1), ("data", "t"))),
    "asarray": (slice(0, 1), ("obj",)),
    "full": (slice(1, 2), ("fill_value",)),
    "arange": (slice(0, 3), ("start", "end", "step")),
    "sparse_coo_tensor": (slice(1, 2), ("values",)),
    **{f"sparse_{kind}_tensor": (slice(2, 3), ("values",)) for kind in ("csr", "csc", "bsr", "bsc", "compressed")},
}
_PROMOTING_WITHOUT_A_POINTWISE_TAG = {
    *("truediv", "floordiv", "mod", "divide", "true_divide", "floor_divide", "multiply", "subtract", "rsub"),
    *("logsumexp", "clip", "angle", "sigmoid", "tanh", "mvlgamma", "polygamma", "result_type"),
}
# These do a part of their arithmetic in integers, so the rules apply to the steps that they are made of.
_COMPOSITES = {
    *("rdiv", "gradient", "cumulative_trapezoid", "trapezoid", "trapz", "pairwise_distance", "cov", "corrcoef"),
    *("tanhshrink", "softsign", "local_response_norm", "triplet_margin_with_distance_loss"),
    *(f"{name}_loss" for name in ("cosine_embedding", "margin_ranking", "poisson_nll", "triplet_margin")),
}
_COMPARISONS = {
    *("eq", "ne", "lt", "le", "gt", "ge", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("bucketize", "searchsorted", "isin", "contains"),
}
_PLAIN_FACTORIES = {"empty", "zeros", "ones"}
_NOT_OPERANDS = ("condition", "sorter", "out")
_COMPLEX = {torch.float16: torch.complex32, torch.float32: torch.complex64, torch.float64: torch.complex128}


def call_under(dtype: Any, process_default: Any, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name, rule = rule_for(getattr(function, "__name__", ""))
    if rule is None or dtype is process_default or kwargs.get("dtype") is not None or not _is_torchs_own(function):
        return function(*args, **kwargs)
    if rule is _make and name in _PLAIN_FACTORIES and "out" not in kwargs:  # most of what building a model calls
        return function(*args, **{**kwargs, "dtype": dtype})
    return rule(_Call(name, function, args, kwargs, dtype, process_default))


class _Call:
    def __init__(self, name: str, function: Function, args: Any, kwargs: Any, dtype: Any, process_default: Any) -> None:
        self.name, self.function, self.args, self.kwargs = name, function, args, kwargs
        self.dtype, self.process_default = dtype, process_default
        self.arguments = [*args, *(value for keyword, value in kwargs.items() if keyword not in _NOT_OPERANDS)]

    def run(self, **more: Any) -> Any:
        return self.function(*self.args, **{**self.kwargs, **more})

    def run_on(self, cast: Callable[[Any], Any], kept: int = -1) -> Any:
        """Run with `cast` applied to each operand, except the one at position `kept`."""

        def converted(value: Any) -> Any:
            return type(value)(map(cast, value)) if type(value) in (list, tuple) else cast(value)

        return self.function(
            *(value if position == kept else converted(value) for position, value in enumerate(self.args)),
            **{key: value if key in _NOT_OPERANDS else converted(value) for key, value in self.kwargs.items()},
        )

    def has_only_integers(self) -> bool:
        """Say whether none of its tensors can decide a floating dtype."""
        values = (item for value in self.arguments for item in (value if type(value) in (list, tuple) else [value]))
        return not any(isinstance(v, torch.Tensor) and (_is_inexact(v.dtype) or v.is_quantized) for v in values)


@cache
def rule_for(full_name: str) -> tuple[str, Callable[[_Call], Any] | None]:
    name = full_name.partition(".")[0]  # without the overload
    bare = name.strip("_").removeprefix("foreach_")
    if name in _CONSTRUCTORS:
        return name, _construct
    if name in _OWN_RULES:
        return name, _OWN_RULES[name]
    if bare in _COMPOSITES:
        return name, _step_by_step
    if bare in _COMPARISONS:
        return name, _compare
    if name[-1:] == "_" and name[-2:] != "__":  # in place, so the dtype is settled
        return name, None
    if any(map(_is_factory, _overloads(name))):
        return name, _make
    return name, _promote if _promotes_integers(bare) or (name[:3] == "__r" and _promotes_integers(bare[1:])) else None


def _overloads(name: str) -> list[Any]:
    packet: Any = getattr(torch.ops.aten, name, None)
    return [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]


def _is_factory(overload: Any) -> bool:
    arguments = {argument.name: argument for argument in overload._schema.arguments}
    return (
        {"dtype", "layout"} <= arguments.keys()
        and arguments["dtype"].default_value is None
        and not any("Tensor" in str(argument.type) for argument in arguments.values())
    )


def _promotes_integers(name: str) -> bool:
    return (
        name in _PROMOTING_WITHOUT_A_POINTWISE_TAG
        or name.startswith(("special_", "arc", "fft_"))
        or any(torch.Tag.pointwise in overload.tags for overload in _overloads(name))
    )


def _is_torchs_own(function: Function) -> bool:
    """A custom op may share a name with one of torch's, and follow other rules."""
    module = getattr(function, "__module__", None) or "torch"
    return module in ("torch", "torch._ops.aten") or (module[:6] == "torch." and module[:10] != "torch._ops")


def _make(call: _Call) -> Any:
    takes_tensors = call.name == "normal" and any(isinstance(value, torch.Tensor) for value in call.arguments)
    if takes_tensors or call.kwargs.get("out") is not None:
        return call.run()
    is_complex = call.name in ("linspace", "logspace") and any(map(_is_complex, call.arguments))
    return call.run(dtype=_complex(call.dtype) if is_complex else call.dtype)


def _construct(call: _Call) -> Any:
    if call.kwargs.get("out") is not None or any(isinstance(argument, torch.dtype) for argument in call.args):
        return call.run()
    positions, keywords = _CONSTRUCTORS[call.name]
    data = [*call.args[positions], *(call.kwargs[keyword] for keyword in keywords if keyword in call.kwargs)]
    if call.name == "asarray" and data and _is_raw_memory(data[0]):
        return call.run(dtype=call.dtype)
    if call.name in ("full", "arange"):  # these take a Scalar, which forgets where the number came from
        if any(map(_is_complex, data)):
            return call.run(dtype=torch.complex128 if call.dtype is torch.float64 else torch.complex64)
        return call.run(dtype=call.dtype) if any(map(_is_float, data)) else call.run()
    result = call.run()  # first, so that bad data raises torch's own error
    wanted = _inferred(data, call.dtype) if _is_inexact(result.dtype) else None
    return result if wanted in (None, result.dtype) else call.run(dtype=wanted)


def _is_raw_memory(value: Any) -> bool:
    """Say whether `asarray` reads `value` as the default dtype. Newer versions go by the buffer's own format."""
    try:
        memoryview(value).release()
    except (TypeError, ValueError) as error:
        pass_on_interruption(error)
        return False
    return not hasattr(value, "dtype") and bool(torch.asarray(bytearray(8), device="cpu").is_floating_point())


def _inferred(data: list[Any], dtype: Any) -> Any:
    """Return the dtype that torch would infer for `data`, or None if the default plays no part."""
    leaves = {(type(leaf), getattr(leaf, "dtype", None)): leaf for leaf in _leaves(data)}.values()
    if not any(isinstance(leaf, float | complex) and not hasattr(leaf, "dtype") for leaf in leaves):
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


def _convert(call: _Call) -> Any:
    """`x.type(torch.Tensor)` converts to the default tensor type."""
    if not any(value is torch.Tensor or (isinstance(value, str) and value == "torch.Tensor") for value in call.args):
        return call.run()
    return call.args[0].to(torch._C.TensorBase.__new__(torch.Tensor).device, call.dtype)


def _step_by_step(call: _Call) -> Any:
    if not any(isinstance(value, torch.Tensor) and not _is_inexact(value.dtype) for value in call.arguments):
        return call.run()
    # Not `with`, which also sets flags that are process-wide.
    torch._C._push_on_torch_dispatch_stack(_Steps(call.dtype, call.process_default))
    try:
        return call.run()
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class _Steps(TorchDispatchMode):
    def __init__(self, dtype: Any, process_default: Any) -> None:
        super().__init__()
        self._defaults = dtype, process_default

    @classmethod
    def _should_skip_dynamo(cls) -> bool:  # or its first use would import dynamo
        return False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):  # in inference mode
            return _step_by_step(_Call("", function.decompose, args, kwargs or {}, *self._defaults))
        return call_under(*self._defaults, function, args, kwargs or {})


def _draw_integers(call: _Call) -> Any:
    """Through `torch.ops`, an explicit `dtype=None` means the default rather than int64."""
    is_explicit = "dtype" in call.kwargs and getattr(call.function, "__module__", None) == "torch._ops.aten"
    return call.run(dtype=call.dtype) if is_explicit else call.run()


def _compare(call: _Call) -> Any:
    numbers = [value for value in call.arguments if not isinstance(value, torch.Tensor)]
    if not any(_is_float(value) or _is_complex(value) for value in numbers) or not call.has_only_integers():
        return call.run()
    cast = _cast_to(_complex(call.dtype) if any(map(_is_complex, numbers)) else call.dtype)
    result = call.run_on(cast)
    return call.args[0].copy_(result) if call.name[-1] == "_" and call.name[-2] != "_" else result


def _compare_closeness(call: _Call) -> Any:
    """Integers that are not equal are compared in the default dtype, where those that overflow are close to nothing."""
    result = call.run()  # first, so that bad arguments raise torch's own error
    if not call.has_only_integers():
        return result
    first, second = (value for value in call.arguments if isinstance(value, torch.Tensor))
    is_finite = (first.to(call.dtype) - second.to(call.dtype)).isfinite()
    as_floats = _Call("", torch.isclose, call.args, call.kwargs, call.dtype, None).run_on(_cast_to(call.dtype))
    close = (first == second) | (as_floats & is_finite)
    return close if call.name == "isclose" else bool(close.all())


def _promote(call: _Call) -> Any:
    is_foreach = call.name.startswith("_foreach_") or getattr(call.function, "__module__", None) == "torch.foreach"
    return _promote_each(call) if is_foreach else _promote_one(call)


def _promote_one(call: _Call) -> Any:
    if not call.has_only_integers():
        return call.run()
    has_out = call.kwargs.get("out") is not None
    if has_out and not _is_inexact(getattr(call.kwargs["out"], "dtype", torch.int64)):
        return call.run()
    # Only the op knows whether it promotes these arguments. `torch.ops` takes no `out=None`.
    result = call.function(*call.args, **{key: value for key, value in call.kwargs.items() if key != "out"})
    first = result[0] if isinstance(result, tuple | list) and result else result
    found = getattr(first, "dtype", first)
    if found is call.process_default:
        wanted = call.dtype
    elif found is _complex(call.process_default):
        wanted = call.dtype if call.name.startswith("fft_") else _complex(call.dtype)
    else:
        return call.run() if has_out else result
    if call.name == "result_type":
        return wanted
    if call.name == "where":  # it only picks values, and its condition stays boolean: Tensor.where takes that second
        position = -1 if "condition" in call.kwargs else int(not getattr(call.function, "__module__", None))
        return call.run_on(lambda value: torch.as_tensor(value, dtype=wanted, device=first.device), kept=position)
    if not any(isinstance(value, torch.Tensor) for value in call.arguments) and isinstance(result, torch.Tensor):
        call.args = torch.scalar_tensor(call.args[0], dtype=wanted, device=result.device), *call.args[1:]
    # A division reads a divisor of one element as it was given, so only torch may cast that.
    is_division = call.name.strip("_").removeprefix("foreach_") in ("div", "divide", "true_divide", "truediv")
    if is_division and call.args and isinstance(call.args[0], torch.Tensor | list | tuple):
        if "other" in call.kwargs:
            call.kwargs = dict(call.kwargs)
            call.args = *call.args, call.kwargs.pop("other")
        return call.run_on(_cast_to(wanted), kept=1)
    return call.run_on(_cast_to(wanted))


def _promote_each(call: _Call) -> Any:
    """A `_foreach_` op promotes the tensors at each position of its lists on their own."""
    results = call.run()
    if not any(result.dtype in (call.process_default, _complex(call.process_default)) for result in results):
        return results

    def at(index: int) -> Any:
        def pick(value: Any) -> Any:
            return [value[index]] if isinstance(value, list | tuple) else value

        args, kwargs = [*map(pick, call.args)], {key: pick(value) for key, value in call.kwargs.items()}
        one = _Call(call.name, call.function, args, kwargs, call.dtype, call.process_default)
        return _promote_one(one)[0] if one.has_only_integers() else results[index]

    return type(results)(map(at, range(len(results))))


def _cast_to(dtype: Any) -> Callable[[Any], Any]:
    return lambda value: value.to(dtype) if isinstance(value, torch.Tensor) else value


def _is_float(value: Any) -> bool:
    """Say whether a Python number, a NumPy number or a tensor is a real one."""
    dtype: Any = getattr(value, "dtype", None)
    return (
        isinstance(value, float | torch.SymFloat) or getattr(dtype, "is_floating_point", False) or _kind(dtype) == "f"
    )


def _is_complex(value: Any) -> bool:
    dtype: Any = getattr(value, "dtype", None)
    return isinstance(value, complex) or getattr(dtype, "is_complex", False) or _kind(dtype) == "c"


def _kind(numpy_dtype: Any) -> object:
    return getattr(numpy_dtype, "kind", None)


def _is_inexact(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def _complex(dtype: Any) -> Any:
    return _COMPLEX.get(dtype, torch.complex64)


_OWN_RULES = {"type": _convert, "randint": _draw_integers, **dict.fromkeys(("isclose", "allclose"), _compare_closeness)}
