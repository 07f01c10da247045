"""Kernels that give the thread's private generator to each op that takes one.

They sit on a dispatch key that torch leaves unused and that only threads inside `rng` include, so they cost nothing
elsewhere. Every other op falls through that key in C++. Ops without a generator argument, such as `rand` and
`dropout`, reach one that has it through the dispatcher, but for a GPU's fused dropout and attention.
"""

from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from threading import local
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ftsafe._errors import warn
from ftsafe._sync.object_locks import locked
from ftsafe._sync.request import lookup
from ftsafe._torch.cuda import cuda_like, device_of_op
from ftsafe._torch.eager import never_compiled
from ftsafe._torch.random_ops import PRIVATE_KEY, PRIVATE_KEY_NAME, RandomOp, random_ops
from ftsafe._torch.rng_devices import DEVICE_GENERATORS, shared_generator
from ftsafe._torch.rng_shared import guard_draws, lent
from ftsafe._torch.shared_generators import PROCESS_GENERATOR

GENERATOR = "private generator"

# Not CustomRNGKeyId, though it sounds right: including that key changes what layer_norm computes.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._parse_dispatch_key(_KEY_NAME)
_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
_libraries: list[Any] = []
_this_thread = local()


@contextmanager
def drawing_privately() -> Iterator[None]:
    if not _libraries:
        _register()
    # Counted, since the tasks of an event loop leave their blocks in any order.
    thread, users = get_ident(), vars(_this_thread).setdefault("users", [])
    users.append(True)
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)
    try:
        yield
    finally:
        users.pop()
        if not users and get_ident() == thread:  # otherwise the key stays, and its kernels find no generator to give
            torch._C._dispatch_tls_set_dispatch_key_included(_KEY, False)


def _register() -> None:
    with locked(_libraries):
        if _libraries:
            return
        aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
        everything.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
        for op in random_ops():
            if op.name.endswith("_attention_for_cpu"):  # it refuses dropout, and a model runs it in every layer
                continue
            aten.impl(
                op.operator, (_kernel if op.generator else _kernel_without_generator)(op), _KEY_NAME, with_keyset=True
            )
            if op.draws_itself and not op.generator:
                aten.impl(op.operator, _device_kernel(op), PRIVATE_KEY_NAME, with_keyset=True)
        torch._ops.key_extractor = _falling_through(torch._ops.key_extractor)
        _libraries.extend([aten, everything])


def _falling_through(keys_of: Callable[..., Any]) -> Callable[..., Any]:
    """Higher-order operators (`cond`, an autograd.Function under `vmap`) are dispatched in Python, with no fallback."""

    @wraps(keys_of)
    def without_our_key(*args: Any, **kwargs: Any) -> Any:
        return keys_of(*args, **kwargs).remove(_KEY)

    return without_our_key


def _kernel(op: RandomOp) -> Callable[..., Any]:
    @never_compiled
    def draw(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        _follow_into_subclass(keyset)
        # A tracer must record the op as the program wrote it, not with this block's generator built in.
        if lookup(GENERATOR) is not None and not (torch._C._len_torch_dispatch_stack() and _is_tracing()):
            private = _private_generator(op, device_of_op(args, kwargs), args, kwargs)
            if private is not None:
                args, kwargs = op.given(private, args, kwargs)
        return op.redispatch(keyset.remove(_KEY), *args, **kwargs)

    return draw


def _kernel_without_generator(op: RandomOp) -> Callable[..., Any]:
    """A dispatch mode runs an op with our key shut off, so the draws inside it would escape.

    Selective checkpointing has such a mode, and so has the first call of a compiled function.
    """
    redispatch = op.redispatch

    @never_compiled
    def draw(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        _follow_into_subclass(keyset)
        if not torch._C._len_torch_dispatch_stack():
            if _needs_device_kernel(op, args, kwargs):
                keyset = keyset.add(PRIVATE_KEY)
            return redispatch(keyset.remove(_KEY), *args, **kwargs)
        if _is_tracing():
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


def _follow_into_subclass(keyset: Any) -> None:
    """A subclass's `__torch_dispatch__` runs with our key shut off too, so only a guard further down sees its draws."""
    if keyset.has(torch.DispatchKey.Python) and not torch._C._len_torch_dispatch_stack():
        guard_draws()


def privately(op: RandomOp, keyset: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """For that guard: make a call that has escaped our key draw from the block's stream after all."""
    if op.generator is None:
        return keyset.add(PRIVATE_KEY) if _needs_device_kernel(op, args, kwargs) else keyset, args, kwargs
    private = _private_generator(op, device_of_op(args, kwargs), args, kwargs)
    return (keyset, args, kwargs) if private is None else (keyset, *op.given(private, args, kwargs))


def _needs_device_kernel(op: RandomOp, args: Any, kwargs: dict[str, Any]) -> bool:
    if not (op.draws_itself or op.keeps_dropout_state) or lookup(GENERATOR) is None or not op.draws(args, kwargs):
        return False
    if op.keeps_dropout_state:
        _warn_once("cuDNN's RNN dropout has one stream for all threads. Put nn.Dropout between one-layer RNNs")
        return False
    device = device_of_op(args, kwargs)
    return device.type != "cpu" and _private_generator(op, device, args, kwargs) is not None


def _device_kernel(op: RandomOp) -> Callable[..., Any]:
    """For a GPU kernel that goes straight to the default generator. Autograd has recorded the op as it was called."""
    is_dropout = op.operator is torch.ops.aten.native_dropout.default
    fused_dropout = torch.ops.aten._fused_dropout.default._handle.redispatch_boxed

    @never_compiled
    def draw(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        keyset, device = keyset.remove(PRIVATE_KEY), device_of_op(args, kwargs)
        if (private := _private_generator(op, device, args, kwargs)) is None:  # another thread closed the block
            return op.redispatch(keyset, *args, **kwargs)
        if not is_dropout:
            with lent(shared_generator(cuda_like(device.type), device.index), private):
                return op.redispatch(keyset, *args, **kwargs)
        tensor, p = args[:2]
        if p == 1:  # draws nothing
            return op.redispatch(keyset, *args, **kwargs)
        output, mask = fused_dropout(keyset, tensor, 1 - p, private)  # the same kernel, with a mask of bytes
        with torch._C.DisableTorchFunction():
            return output, mask.view(torch.bool)

    return draw


def _private_generator(op: RandomOp, device: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the block's generator for a call that would use the default one, or None."""
    if device is None or device.type == "cpu":
        return lookup(GENERATOR) if op.uses(PROCESS_GENERATOR, args, kwargs) else None
    backend, block = cuda_like(device.type), lookup(DEVICE_GENERATORS)
    if backend is None:
        if device.type != "meta" and op.uses(PROCESS_GENERATOR, args, kwargs):
            _warn_once(f"this draw on {device.type} uses the generator that all threads share. Pass it one of its own")
        return None
    if block is None or not backend.is_initialized():  # a factory starts CUDA, and then comes back with a tensor
        return None
    index = backend.current_device() if device.index is None else device.index
    if index >= len(backend.default_generators) or not op.uses(shared_generator(backend, index), args, kwargs):
        return None
    if (generators := block.of(device.type)) is None:
        _warn_once("a CUDA graph draws from the generator that all threads share. Draw outside it, and pass that in")
        return None
    return generators[index]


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


@cache
def _warn_once(problem: str) -> None:
    warn(f"ftsafe.rng does not cover this: {problem}.")
