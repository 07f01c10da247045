"""Kernels that give the thread's private generator to each op that takes one.

They sit on a dispatch key that torch leaves unused and that only threads inside `rng` include, so they cost nothing
elsewhere. Every other op falls through that key in C++. Ops without a generator argument, such as `rand` and
`dropout`, reach one that has it through the dispatcher.
"""

import warnings
from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ftsafe._errors import FtsafeWarning
from ftsafe._sync.object_locks import locked
from ftsafe._sync.request import lookup
from ftsafe._torch.eager import never_compiled

GENERATOR = "private generator"
PROCESS_GENERATOR = torch._C.default_generator

# Not CustomRNGKeyId, though it sounds right: including that key changes what layer_norm computes.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._parse_dispatch_key(_KEY_NAME)
_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
_libraries: list[Any] = []


@contextmanager
def drawing_privately() -> Iterator[None]:
    if not _libraries:
        _register()
    thread, was_included = get_ident(), torch._C._dispatch_tls_is_dispatch_key_included(_KEY)
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)
    try:
        yield
    finally:
        if get_ident() == thread:  # otherwise the key stays, and its kernels find no generator to give
            torch._C._dispatch_tls_set_dispatch_key_included(_KEY, was_included)


def _register() -> None:
    with locked(_libraries):
        if _libraries:
            return
        aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
        everything.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
        for operator, make_kernel in _random_operators():
            aten.impl(operator, make_kernel(operator), _KEY_NAME, with_keyset=True)
        _libraries.extend([aten, everything])


def _random_operators() -> Iterator[tuple[Any, Callable[[Any], Callable[..., Any]]]]:
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        if namespace != "aten":
            continue
        name, _, overload = rest.partition(".")
        is_random = torch.Tag.nondeterministic_seeded in torch._C._get_operation_overload(f"aten::{name}", overload)[2]
        if "Generator" in str(torch._C._get_schema(f"aten::{name}", overload)):
            yield _operator(name, overload), _kernel
        elif is_random and not torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CompositeImplicitAutograd"):
            yield _operator(name, overload), _kernel_without_generator


def _operator(name: str, overload: str) -> Any:
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def _kernel(operator: Any) -> Callable[..., Any]:
    position, parameter = next(
        (position, argument)
        for position, argument in enumerate(operator._schema.arguments)
        if "Generator" in str(argument.type)
    )
    name, is_keyword, redispatch = parameter.name, parameter.kwarg_only, operator._handle.redispatch_boxed
    defaults = [argument.default_value for argument in operator._schema.arguments[:position]]

    @never_compiled
    def draw(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get(name) if is_keyword or len(args) <= position else args[position]
        private = lookup(GENERATOR)
        # `random_split` and others pass the process's generator by name.
        is_default = given is None or given._cdata == PROCESS_GENERATOR._cdata
        if private is not None and is_default and _draws_on_cpu(args, kwargs):
            if is_keyword:
                kwargs[name] = private
            else:  # torch leaves out trailing arguments that have their default
                args = (*args[:position], *defaults[len(args) :], private, *args[position + 1 :])
        return redispatch(keyset.remove(_KEY), *args, **kwargs)

    return draw


def _kernel_without_generator(operator: Any) -> Callable[..., Any]:
    """A dispatch mode runs an op with our key shut off, so the draws inside it would escape.

    Selective checkpointing has such a mode, and so has the first call of a compiled function.
    """
    redispatch = operator._handle.redispatch_boxed

    @never_compiled
    def draw(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch._C._len_torch_dispatch_stack() or _is_tracing():
            return redispatch(keyset.remove(_KEY), *args, **kwargs)
        with _disable_current_modes() as modes, _KeyBackOn():
            for mode in reversed(modes):
                torch._C._push_on_torch_dispatch_stack(mode)
            try:
                return redispatch(keyset.remove(_KEY), *args, **kwargs)
            finally:
                for _ in modes:
                    torch._C._pop_torch_dispatch_stack(None)

    return draw


class _KeyBackOn(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import dynamo, and the kernel has turned it off already

    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)  # the base class would also set process-wide flags

    def __exit__(self, *exc_info: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C._SetExcludeDispatchKeyGuard(_KEY, False):
            return operator(*args, **(kwargs or {}))


def _is_tracing() -> bool:
    return any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def _draws_on_cpu(args: Any, kwargs: dict[str, Any]) -> bool:
    # A tracer must record the op as the program wrote it, not with this block's generator built in.
    if torch._C._len_torch_dispatch_stack() and _is_tracing():
        return False
    with torch._C.DisableTorchFunction():
        tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        device = kwargs.get("device") or next((tensor.device for tensor in tensors), None)
    if device is None or device.type == "cpu":
        return True
    if device.type != "meta":
        _warn_once(device.type)
    return False


@cache
def _warn_once(device_type: str) -> None:
    message = f"ftsafe.rng covers the CPU only: this draw on {device_type} uses the generator that all threads share"
    warnings.warn(message, FtsafeWarning, stacklevel=4)
