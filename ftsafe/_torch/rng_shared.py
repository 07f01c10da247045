"""Keeping other threads off a device's default generator while it is not theirs to use.

That is so at two times. Up to torch 2.11, a graph capture puts it in a mode in which every other draw raises. And the
attention kernels take no generator, so inside `rng` the default one is pointed at the private state for one launch.

From the first such time on, every random op passes a kernel that holds the two locks shared. It sits on
BackendSelect, which all ops fall through until then: torch fills in that entry before it routes calls to it, so
adding the kernel is safe beside running threads, as replacing a CUDA kernel would not be. It is never removed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ftsafe._patching.patch import Function, Patch
from ftsafe._sync.lock import EXCLUSIVE, SHARED, Lock
from ftsafe._sync.object_locks import locked
from ftsafe._torch import captures
from ftsafe._torch.cuda import capture_takes_generator, cuda_like, device_of_op
from ftsafe._torch.eager import never_compiled, unless_compiling
from ftsafe._torch.random_ops import PRIVATE_KEY, RandomOp, has_kernel, random_ops
from ftsafe._torch.rng_devices import shared_generator

generators = Lock("the GPU's default generator")

_KEY_NAME = "BackendSelect"
_KEY = torch.DispatchKey.BackendSelect
_CUDA, _PLUG_IN = torch.DispatchKey.CUDA, torch.DispatchKey.PrivateUse1
_STATE_FUNCTIONS = "get_rng_state set_rng_state manual_seed manual_seed_all seed seed_all initial_seed"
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


@contextmanager
def lent(backend: Any, default: Any, private: Any) -> Iterator[None]:
    """Make the default generator draw from the state of `private`, with every other user of it kept out."""
    if backend not in _guarded_backends:
        guard_draws()
        _guard_state_functions(backend)
    with generators.hold(EXCLUSIVE, "attention dropout inside ftsafe.rng"):
        own_state = default.graphsafe_get_state()
        try:
            default.graphsafe_set_state(private)
            yield
        finally:
            default.graphsafe_set_state(own_state)


def _guard(op: RandomOp) -> Callable[..., Any]:
    @never_compiled
    def draw(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        below = keyset.remove(_KEY)
        is_on_gpu = keyset.has(_CUDA) or keyset.has(_PLUG_IN)
        if not is_on_gpu or keyset.has(PRIVATE_KEY) or not op.draws(args, kwargs):
            return op.redispatch(below, *args, **kwargs)
        device = device_of_op(args, kwargs)
        backend = cuda_like(device.type)
        if backend is None or not op.uses(shared_generator(backend, device.index), args, kwargs):
            return op.redispatch(below, *args, **kwargs)
        if not capture_takes_generator(device.type):
            with generators.hold(SHARED, "a random op"):
                return op.redispatch(below, *args, **kwargs)
        with (
            captures.between_captures(device.type, device.index, "a random op"),
            generators.hold(SHARED, "a random op"),
        ):
            return op.redispatch(below, *args, **kwargs)

    return draw


def _guard_state_functions(backend: Any) -> None:
    with locked(_guarded_backends):
        if backend not in _guarded_backends:
            patch = Patch()
            for name in _STATE_FUNCTIONS.split():
                if hasattr(backend, name):
                    patch.redirect(backend, name, _not_while_lent)
            _guarded_backends[backend] = patch


@unless_compiling
def _not_while_lent(stock: Function) -> Function:
    def use_state(*args: Any, **kwargs: Any) -> Any:
        with generators.hold(SHARED, f"{stock.__name__}()"):
            return stock(*args, **kwargs)

    return use_state
