"""A CUDA graph capture beside other threads.

The default mode forbids the whole process to allocate or wait, so it becomes "thread_local". What spoils a capture in
that mode too waits for it to end: another capture, a device-wide `synchronize` and, up to torch 2.11, a draw from the
default generator. `empty_cache` need not wait, since the allocator frees nothing meanwhile.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from ftsafe._errors import ShimError
from ftsafe._patching.patch import Function, Patch, expect, innermost
from ftsafe._patching.redirect import Redirect
from ftsafe._process.interrupts import pass_on_interruption
from ftsafe._sync.request import WhileInUse
from ftsafe._torch import captures, cuda, rng_shared
from ftsafe._torch.cuda import REGISTER_PLUG_IN, RUN_BACKWARD, cuda_like, plug_in_type
from ftsafe._torch.eager import unless_compiling
from ftsafe._torch.shared_generators import on_devices


def apply(torch: ModuleType, patch: Patch) -> None:
    shim = _mend(torch.cuda, "cuda", patch)
    patch.redirect(*RUN_BACKWARD, unless_compiling(_telling_the_wait_for_graph))
    if hasattr(torch, "accelerator"):
        patch.redirect(torch.accelerator, "synchronize", unless_compiling(shim.synchronizing))

    def mend_simulation() -> None:
        if (backend := cuda_like(plug_in_type())) is not None:
            _mend(backend, plug_in_type(), patch)

    def then_mend(stock: Function) -> Function:
        def register(device_type: str, *args: Any, **kwargs: Any) -> None:
            stock(device_type, *args, **kwargs)
            if device_type == plug_in_type():
                mend_simulation()

        return register

    patch.redirect(*REGISTER_PLUG_IN, then_mend)
    mend_simulation()


def _mend(backend: Any, device_type: str, patch: Patch) -> "_Captures":
    expect(backend.graph, "__init__", "capture_stream")
    expect(backend.graph, "__enter__", "capture_begin")
    if "capture_error_mode" not in innermost(backend.CUDAGraph, "capture_begin").__code__.co_varnames[2:3]:
        raise ShimError("CUDAGraph.capture_begin no longer takes capture_error_mode second")
    shim = _Captures(backend, device_type)
    patch.on_undo(shim.end_all_turns)
    patch.wrap(backend.graph, "__enter__", shim.entering)
    patch.wrap(backend.graph, "__exit__", shim.ending)
    patch.wrap(backend.CUDAGraph, "capture_begin", shim.beginning)
    for name in ("capture_end", "capture_end_pre", "reset"):
        if name == "capture_end" or name in vars(backend.CUDAGraph):
            patch.wrap(backend.CUDAGraph, name, shim.ending)
    if cuda.CAPTURE_TAKES_GENERATOR:
        patch.wrap(backend.CUDAGraph, "replay", shim.replaying)
    patch.redirect(backend, "synchronize", unless_compiling(shim.synchronizing))
    return shim


class _Captures:
    def __init__(self, backend: Any, device_type: str) -> None:
        self._backend = backend
        self._type = device_type
        self._turns: dict[int, Callable[[], object]] = {}
        """The step that ends each turn, by the id of the graph or the block that took it."""
        self._devices: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def entering(self, stock: Function) -> Function:
        """The turn spans the whole block, which synchronizes first and is on a stream that all blocks share."""

        def enter(block: Any, *args: Any, **kwargs: Any) -> Any:
            with self._turn(block, block.capture_stream.device.index):
                return stock(block, *args, **kwargs)

        return enter

    def beginning(self, stock: Function) -> Function:
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) > 1:
                args = (args[0], _for_this_thread(args[1]), *args[2:])
            else:
                kwargs["capture_error_mode"] = _for_this_thread(kwargs.get("capture_error_mode", "global"))
            index = self._devices[graph] = self._backend.current_device()
            with self._turn(graph, index):
                return on_devices.call("capture_begin()", partial(stock, graph, *args, **kwargs))

        return capture_begin

    def ending(self, stock: Function) -> Function:
        def end(owner: Any, *args: Any, **kwargs: Any) -> Any:
            end_turn = self._turns.pop(id(owner), None)  # now, or `capture_end_pre` would end it from inside
            try:
                return stock(owner, *args, **kwargs)
            finally:
                if end_turn is not None:
                    end_turn()

        return end

    def end_all_turns(self) -> None:
        """A capture that is open when the shim goes will end in torch's own code."""
        for end_turn in self._turns.copy().values():
            end_turn()

    def replaying(self, stock: Function) -> Function:
        """A replay advances the generator."""

        def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if (index := self._devices.get(graph)) is None:
                return stock(graph, *args, **kwargs)
            with captures.between_captures(self._type, index, "replay()"):
                return stock(graph, *args, **kwargs)

        return replay

    def synchronizing(self, stock: Function) -> Function:
        def synchronize(device: Any = None, *args: Any, **kwargs: Any) -> Any:
            if (index := self._index_of(device)) is None:
                return stock(device, *args, **kwargs)
            with captures.between_captures(self._type, index, "synchronize()"):
                return stock(device, *args, **kwargs)

        return synchronize

    def _index_of(self, device: Any) -> int | None:
        """Return None if nothing can be capturing, or if `synchronize` will have an error of its own to raise."""
        if not self._backend.is_initialized():
            return None
        if device is None:
            return int(self._backend.current_device())
        try:
            with self._backend.device(device):
                return int(self._backend.current_device())
        except (RuntimeError, TypeError, ValueError) as error:
            pass_on_interruption(error)
            return None

    @contextmanager
    def _turn(self, owner: object, index: int) -> Iterator[None]:
        """Begin a turn that outlasts this block, unless the block fails."""
        with ExitStack() as turn:
            turn.callback(captures.begin(self._type, index))
            if cuda.CAPTURE_TAKES_GENERATOR and not rng_shared.is_guarded():
                turn.callback(_guard_for_new_threads.use())
                if threading.active_count() > 1:
                    rng_shared.guard_draws()
            yield
            key, steps, turns = id(owner), turn.pop_all(), self._turns
        steps.callback(turns.pop, key, None)
        turns[key] = weakref.finalize(owner, steps.close)  # one that is dropped unfinished keeps nobody waiting


class _GuardForNewThreads(WhileInUse):
    """A program that captures with no other thread in sight keeps torch's own random ops, and their speed."""

    def put_in_place(self) -> None:
        self._redirect = redirect = Redirect(innermost(threading.Thread, "start"))

        def start(*args: Any, **kwargs: Any) -> Any:
            rng_shared.guard_draws()
            return redirect.original(*args, **kwargs)

        redirect.open(start)

    def take_away(self) -> None:
        self._redirect.close()


_guard_for_new_threads = _GuardForNewThreads()


def _for_this_thread(mode: object) -> object:
    return "thread_local" if mode == "global" else mode


def _telling_the_wait_for_graph(stock: Function) -> Function:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if not captures.is_capturing_here():
            return stock(*args, **kwargs)
        with captures.waiting_for_autograd():
            return stock(*args, **kwargs)

    return run_backward
