"""A default dtype of the request's own, for the loaders and for `ftsafe.default_dtype`.

Inside the scope `torch.set_default_dtype` and `torch.get_default_dtype` act on the scope's value, and a
TorchFunctionMode applies `dtype_rules` to each call. Loaders pay for the mode only while their dtype differs
from the process's, which is the construction window.
"""

from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from ftsafe._overrides.decorators import decorating
from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.proxies import unproxied
from ftsafe._sync.request import lookup
from ftsafe._torch.dtype_rules import call_under, rule_for

KEY, PRIVATE = "default dtype", "a scope for the default dtype"
_DEFAULTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SPELLINGS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_process_default = unproxied(torch._C.get_default_dtype)
_stock_set = unproxied(torch._C._set_default_dtype)
_stock_range = unproxied(torch.range)
_stock_nested_tensor = unproxied(torch._C._nested.nested_tensor)


class Own:
    """A request's default."""

    def __init__(self, dtype: Any) -> None:
        self.dtype, self.is_used = dtype, False

    def set(self, dtype: Any) -> None:
        if not can_be_the_default(dtype):
            _stock_set(dtype)  # raises torch's own error
        self.dtype = dtype


def can_be_the_default(dtype: object) -> bool:
    return isinstance(dtype, torch.dtype) and dtype in _DEFAULTABLE


@decorating
def default_dtype(dtype: Any) -> Iterator[None]:
    """`torch.set_default_dtype(dtype)` for this request, until the block ends. Takes a dtype or its name.

    Inside it, `torch.set_default_dtype` and `torch.get_default_dtype` act on the request's value. torch's default is
    one C++ global, so it is emulated call by call, for a few microseconds each: build inside the block and run outside
    it. Factories, constructors and integer promotion match torch bit for bit. These still follow the process's default:
    bare `torch.finfo()`, `torch.result_type`, integers promoted to a complex dtype, and tensors that C++ makes itself.
    """
    parsed = dtype
    if isinstance(dtype, str):
        name = dtype.strip().lower().removeprefix("torch.")
        parsed = vars(torch).get(_SPELLINGS.get(name, name))
    if not can_be_the_default(parsed):
        raise ValueError(f"a default dtype must be float16, bfloat16, float32 or float64, not {dtype!r}")
    with private_default_dtype(parsed) as scope:
        scope.reaches_callers = False
        yield


@contextmanager
def private_default_dtype(dtype: Any = None) -> Iterator[Overrides]:
    """Keep this request's calls of `torch.set_default_dtype` to itself, and undo them at the end."""
    mode, own = _Emulation(), Own(None)

    def set_own(new: Any) -> None:
        own.set(new)
        scope.values[KEY] = own
        if new is _process_default() and dtype is None:
            mode.leave()
        else:
            _override_constructors(scope)
            mode.join()

    with Overrides({PRIVATE: True}, in_other_threads=emulating) as scope:
        scope.override(torch._C, "_set_default_dtype", set_own)
        scope.override(torch, "get_default_dtype", _request_default)
        try:
            if dtype is not None:
                set_own(dtype)
            yield scope
        finally:
            mode.leave()


def put_in_place(scope: Overrides, own: Own) -> None:
    """The same for a scope that is open already. Its threads also have to be `emulating`."""
    scope.values[KEY] = own
    scope.override(torch._C, "_set_default_dtype", own.set)
    scope.override(torch, "get_default_dtype", _request_default)
    _override_constructors(scope)


def _override_constructors(scope: Overrides) -> None:
    scope.override(torch.Tensor, "__new__", staticmethod(_new_tensor))
    scope.override(torch._C._nested, "nested_tensor", _new_nested_tensor)
    scope.override(torch, "range", _range)


def watch_use() -> Callable[[], bool]:
    """Return a function that says whether the caller's default has been used since. The process's cannot tell."""
    if (own := lookup(KEY)) is None:
        return lambda: True
    own.is_used = False
    return lambda: own.is_used


def warm_device_constructors() -> None:
    """torch caches the factories that `with torch.device(...)` affects. The cache must not capture a proxy."""
    _device_constructors()


def _request_default() -> Any:
    return _process_default() if (own := lookup(KEY)) is None else own.dtype


@contextmanager
def emulating() -> Iterator[None]:
    mode = _Emulation()
    try:
        mode.join()
        yield
    finally:
        mode.leave()


class _Emulation(TorchFunctionMode):
    """Joins and leaves its thread's mode stack at any moment, since `set_default_dtype` does not nest."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = get_ident()
        self._has_joined = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if rule_for(getattr(function, "__name__", ""))[1] is None or (own := lookup(KEY)) is None:
            return function(*args, **kwargs) if kwargs else function(*args)
        if not own.is_used:
            own.is_used = True
        return call_under(own.dtype, _process_default(), function, args, kwargs or {})

    def join(self) -> None:
        if not self._has_joined and self._thread == get_ident():
            modes = [mode for mode in _take_modes() if not (type(mode) is _Emulation and not mode._has_joined)]
            # Under every mode that a `with` will pop; `set_default_device` insists on the very bottom.
            keeps_bottom = bool(modes) and modes[0] is getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
            modes.insert(keeps_bottom, self)
            _put_modes(modes)
            self._has_joined = True

    def leave(self) -> None:
        # From another thread the stack is out of reach. The mode then passes everything through until the next joins.
        if self._has_joined and self._thread == get_ident():
            _put_modes([mode for mode in _take_modes() if mode is not self])
        self._has_joined = False


def _take_modes() -> list[Any]:
    return [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]


def _put_modes(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _new_tensor(*arguments: Any, **kwargs: Any) -> Any:
    """`torch.Tensor(3, 4)` and `torch.Tensor([1, 2])`, which no mode sees. dynamo's import checks the signature."""
    kind, *args = arguments
    construct, dtype = torch._C.TensorBase.__new__, _request_default()
    is_alias = "other" in kwargs or "cdata" in kwargs or (len(args) == 1 and isinstance(args[0], torch.Tensor))
    if is_alias or (dtype is _process_default() and kind is torch.Tensor):
        return construct(kind, *args, **kwargs)
    with torch._C.DisableTorchFunction():  # `new` is the same constructor, with the dtype of its tensor for a default
        made = construct(torch.Tensor).to(dtype).new(*args, **kwargs)
    return made if kind is torch.Tensor else torch.Tensor._make_subclass(kind, made)


def _new_nested_tensor(tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """No mode sees this constructor either. It takes the dtype that its first part has, or would have as a tensor."""
    if not args and kwargs.get("dtype") is None and isinstance(tensors, list | tuple):
        first = tensors[0] if tensors else []
        kwargs["dtype"] = (first if isinstance(first, torch.Tensor) else torch.tensor(first, device="cpu")).dtype
    return _stock_nested_tensor(tensors, *args, **kwargs)


def _range(*args: Any, **kwargs: Any) -> Any:
    """Nor this factory."""
    return call_under(_request_default(), _process_default(), _stock_range, args, kwargs)
