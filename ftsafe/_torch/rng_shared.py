"""Guards around every use of a default generator, for the times when it is not simply the caller's to use.

- Another request has a view of its own (`shared_generators`).
- Up to torch 2.11, a graph capture puts it in a mode in which every other draw raises.
- The attention kernels take no generator, so inside `rng` the default one is pointed at the private state for a launch.
- Inside `rng`, a tensor subclass draws with the keys of `rng_kernels` shut off.

From the first such time on, every random op passes a kernel. It sits on BackendSelect, which all ops fall through until
then: torch fills in that entry before it routes calls to it, so adding the kernel is safe beside running threads, as
replacing a CUDA kernel would not be. It is never removed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from ftsafe._overrides.staged import Staged
from ftsafe._patching.patch import Function, Patch, innermost
from ftsafe._sync.lock import Claim
from ftsafe._sync.object_locks import locked
from ftsafe._sync.request import lookup
from ftsafe._torch import captures, cuda
from ftsafe._torch.cuda import cuda_like, device_of_op, plug_in_type
from ftsafe._torch.eager import never_compiled, unless_compiling
from ftsafe._torch.random_ops import PRIVATE_KEY, RandomOp, has_kernel, random_ops
from ftsafe._torch.rng_devices import shared_generator
from ftsafe._torch.shared_generators import PROCESS_GENERATOR, is_capturing, on_devices, on_host

PRIVATELY = "how to draw privately"
"""Inside `rng`: takes an op with its keys and arguments, and gives those that draw from the block's stream."""

_KEY_NAME = "BackendSelect"
_KEY = torch.DispatchKey.BackendSelect
_CPU, _CUDA, _PLUG_IN = torch.DispatchKey.CPU, torch.DispatchKey.CUDA, torch.DispatchKey.PrivateUse1
_HOST = torch.device("cpu")
_STATE_FUNCTIONS = "get_rng_state set_rng_state manual_seed manual_seed_all seed seed_all initial_seed"
_ANY_ACCELERATOR = getattr(torch.accelerator, "random", None)
_libraries: list[Any] = []
_guarded_backends: dict[Any, Patch] = {}


def is_guarded() -> bool:
    return bool(_libraries)


def guard_draws() -> None:
    if _libraries:
        return
    with locked(_libraries):
        if not _libraries:
            aten = torch.library.Library("aten", "IMPL")
            for op in random_ops():
                if op.draws_itself and not has_kernel(op.name, _KEY_NAME):
                    aten.impl(op.operator, _guard(op), _KEY_NAME, with_keyset=True)
            _libraries.append(aten)


def guard_every_use() -> None:
    guard_draws()
    for backend in (torch.random, torch.cuda, _ANY_ACCELERATOR, cuda_like(plug_in_type())):
        if backend is not None and backend not in _guarded_backends:
            _guard_state_functions(backend)


@contextmanager
def lent(default: Any, private: Any) -> Iterator[None]:
    """Make the default generator draw from the state of `private`, with every other user of it kept out."""
    guard_every_use()
    with on_devices.alone("attention dropout inside ftsafe.rng"):
        own_state = default.graphsafe_get_state()
        try:
            default.graphsafe_set_state(private)
            yield
        finally:
            default.graphsafe_set_state(own_state)


def _guard(op: RandomOp) -> Callable[..., Any]:
    @never_compiled
    def draw(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        keyset = keyset.remove(_KEY)
        if (privately := lookup(PRIVATELY)) is not None:
            keyset, args, kwargs = privately(op, keyset, args, kwargs)
        if keyset.has(PRIVATE_KEY) or not op.draws(args, kwargs):
            return op.redispatch(keyset, *args, **kwargs)
        if keyset.has(_CUDA) or keyset.has(_PLUG_IN):
            return _draw_on_a_device(op, keyset, args, kwargs)
        if keyset.has(_CPU) and op.generator and op.uses(PROCESS_GENERATOR, args, kwargs):
            return on_host.call("a random op", on_host.draw, _HOST, partial(op.redispatch, keyset, *args, **kwargs))
        return op.redispatch(keyset, *args, **kwargs)

    return draw


def _draw_on_a_device(op: RandomOp, keyset: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    device, draw = device_of_op(args, kwargs), partial(op.redispatch, keyset, *args, **kwargs)
    backend = cuda_like(device.type)
    if backend is None or not op.uses(shared_generator(backend, device.index), args, kwargs):
        return draw()
    must_wait = cuda.CAPTURE_TAKES_GENERATOR
    with captures.between_captures(device.type, device.index, "a random op") if must_wait else nullcontext():
        if not backend.is_current_stream_capturing():
            return on_devices.call("a random op", on_devices.draw, device, draw)
        with Claim(on_devices.lock, on_devices.own_view(), "a random op"):
            return draw()


def _guard_state_functions(backend: Any) -> None:
    with locked(_guarded_backends):
        if backend not in _guarded_backends:
            patch = Patch()
            guard = unless_compiling(partial(_with_own_view, on_host if backend is torch.random else on_devices))
            for name in filter(partial(hasattr, backend), _STATE_FUNCTIONS.split()):
                patch.redirect_function(function := innermost(backend, name), guard)
                never_compiled(function)  # dynamo skips it by its file, which the redirect's code does not have
            if hasattr(backend, "CUDAGraph"):  # a replay draws, and not through the dispatcher
                patch.redirect_function(innermost(backend.CUDAGraph, "replay"), guard)
            _guarded_backends[backend] = patch


def _with_own_view(generators: Staged, stock: Function) -> Function:
    def use_state(*args: Any, **kwargs: Any) -> Any:
        if generators is on_devices and is_capturing():
            return stock(*args, **kwargs)
        return generators.call(f"{stock.__name__}()", partial(stock, *args, **kwargs))

    return use_state
