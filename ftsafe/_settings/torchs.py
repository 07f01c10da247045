"""Seeding torch, and its default dtype."""

from _thread import get_ident
from collections.abc import Callable
from functools import partial
from random import SystemRandom
from threading import local
from typing import Any

import torch

from ftsafe._patching.patch import Function, Patch
from ftsafe._settings.callers import Access, Spelling
from ftsafe._settings.flows import Flow
from ftsafe._settings.resources import Private, Resource
from ftsafe._sync.request import Block, lookup
from ftsafe._torch import default_dtype
from ftsafe._torch.eager import never_compiled, unless_compiling
from ftsafe._torch.rng import Stream
from ftsafe._torch.rng_kernels import GENERATOR, drawing_privately
from ftsafe._torch.rng_shared import guard_draws
from ftsafe._torch.shared_generators import PROCESS_GENERATOR, State, on_host
from ftsafe._torch.watched import DTYPE_SETTING


class _Stream(Private):
    def __init__(self) -> None:
        self._stream = Stream(SystemRandom().getrandbits(63))  # for the devices that the seeding leaves out

    def put_in_place(self, flow: Flow) -> None:
        self._stream.put_in_place(flow)
        flow.need_on_threads(GENERATOR, drawing_privately)
        if flow.thread != get_ident():
            guard_draws()  # its thread may draw before it has caught up


def _own_generator() -> Any:
    return lookup(GENERATOR, PROCESS_GENERATOR)


class _Seed(Resource):
    def make_private(self) -> Private:
        return _Stream()

    def watch(self) -> Callable[[], bool]:
        before = State(generator := _own_generator())
        return lambda: State(generator) != before

    def is_given_by(self, block: Block) -> bool:
        return GENERATOR in block.values or getattr(block, "state", None) is on_host


class _Dtype(Private):
    def __init__(self) -> None:
        self._dtype = default_dtype.Own(torch.get_default_dtype())

    def put_in_place(self, flow: Flow) -> None:
        default_dtype.put_in_place(flow, self._dtype)
        flow.need_on_threads(default_dtype.KEY, default_dtype.emulating)


class _DefaultDtype(Resource):
    outlasts = True

    def make_private(self) -> Private:
        return _Dtype()

    def watch(self) -> Callable[[], bool]:
        return default_dtype.watch_use()

    def is_given_by(self, block: Block) -> bool:
        return default_dtype.PRIVATE in block.values


SEED = _Seed(
    Spelling("torch's seed", {"get_rng_state", "get_rng_state_all"}, {"set_rng_state", "set_rng_state_all"}),
    Access(lambda: State(_own_generator()), lambda state: torch.set_rng_state(state.tensor)),
)
DTYPE = _DefaultDtype(
    Spelling(DTYPE_SETTING, {"get_default_dtype"}, {"set_default_dtype"}),
    Access(lambda: torch.get_default_dtype(), lambda dtype: torch.set_default_dtype(dtype)),  # as overridden by then
)
seeders: list[object] = []
"""The modules whose seeding is by request."""


def keep_seeds(patch: Patch, owner: object, names: tuple[str, ...]) -> None:
    seeders.append(owner)
    patch.on_undo(partial(seeders.remove, owner))
    for name in names:
        patch.redirect(owner, name, unless_compiling(_seeding))
        never_compiled(getattr(owner, name))


def _seeding(stock: Function) -> Function:
    def seed(*args: Any, **kwargs: Any) -> Any:
        if _this_thread.is_seeding:  # `torch.manual_seed` seeds each device by its own function
            return stock(*args, **kwargs)
        return SEED.set(partial(_seed_once, stock, args, kwargs), way=stock)

    return seed


class _ThisThread(local):
    is_seeding = False


_this_thread = _ThisThread()


def _seed_once(stock: Function, args: Any, kwargs: Any) -> Any:
    try:
        _this_thread.is_seeding = True
        return stock(*args, **kwargs)
    finally:
        _this_thread.is_seeding = False


def keep_default_dtype(patch: Patch) -> None:
    def by_request(stock: Function) -> Function:
        def set_default_dtype(dtype: Any) -> Any:
            if not default_dtype.can_be_the_default(dtype):
                return stock(dtype)  # raises torch's own error
            return DTYPE.set(partial(stock, dtype), new=dtype, old=torch.get_default_dtype())

        return set_default_dtype

    patch.redirect(torch, "set_default_dtype", unless_compiling(by_request))
