"""A worker's own stream, and the other streams that its task has to wait for.

CUDA cannot say whose work a stream holds, so the ways to reach one are watched: making it current, taking its raw
handle, and handing work to another thread, which starts on the default stream.
"""

import ctypes
import gc
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch

from ftsafe._overrides.propagation import propagation_hooks
from ftsafe._patching.patch import Function, Patch
from ftsafe._sync.object_locks import locked
from ftsafe._sync.request import Scope, lookup
from ftsafe._torch.eager import never_compiled, unless_compiling
from ftsafe.pool.streams import Origin

_PRIORITY = -1
"""torch deals out 32 streams of each priority in turn. A worker must not get the one that a graph is captured on."""


class _StreamsUsed(Scope):
    """One task's. Any thread of the task may add to it."""

    concerns_backward = False  # autograd makes the caller's stream wait for the ones that it used

    def __init__(self, backend: Any, device: Any) -> None:
        super().__init__({_StreamsUsed: self}, in_other_threads=self._handed_off)
        self.backend, self._device = backend, device
        self.events: dict[tuple[int, int], Any] = {}
        self.open_ended: dict[tuple[int, int], Any] = {}
        """The streams on which work may be queued at any time until the task ends."""

    def leaving(self) -> None:
        """Mark the current stream now: by the task's end it may hold others' work, or be capturing."""
        if not self.backend.is_current_stream_capturing():
            stream = self.backend.current_stream()
            self.events[_key(stream)] = stream.record_event(self.events.get(_key(stream)))

    def exposed(self, stream: Any) -> None:
        if not self.backend.is_current_stream_capturing():
            self.open_ended[_key(stream)] = stream

    def _handed_off(self) -> nullcontext[None]:
        stream = self.backend.default_stream(self._device)
        self.open_ended[_key(stream)] = stream
        return nullcontext()


def _key(stream: Any) -> tuple[int, int]:
    return stream.device_index, stream.stream_id


class WorkerStream:
    """Made and used on its worker's thread. Between tasks that is on the default stream, for callbacks' sake."""

    def __init__(self, backend: Any, device: Any) -> None:
        self._backend = backend
        self._device = device
        self._stream = backend.Stream(device, priority=_PRIORITY)
        self._used = _StreamsUsed(backend, device)
        _watch(backend)

    def begin(self, origins: Sequence[Origin]) -> Scope:
        """Return the scope that the task must see."""
        self._backend.set_stream(self._stream)
        self._used.open()
        for origin in origins:
            if origin.stream.device == self._device:
                self._stream.wait_event(origin.event)
        return self._used

    def finish(self) -> None:
        """Wait for the task's work."""
        backend, used = self._backend, self._used
        try:
            used.leaving()
            used.close()
            for stream in (*used.open_ended.copy().values(), self._stream):
                backend.set_stream(stream)
                used.leaving()
            if backend.is_current_stream_capturing():  # it would swallow the work of every later task
                self._stream = backend.Stream(self._device, priority=_PRIORITY)
                raise RuntimeError("the task began a graph capture on its worker's stream, and did not end it")
            for event in used.events.copy().values():
                event.synchronize()
        finally:
            used.close()
            self._used = _StreamsUsed(backend, self._device)
            backend.set_stream(backend.default_stream(self._device))


_watched: set[Any] = set()


def _watch(backend: Any) -> None:
    """Never undone: a pool needs no shims, and outlives `uninstall()`."""
    with locked(_watched):
        if backend in _watched:
            return
        patch = Patch()
        patch.redirect(backend, "set_stream", _noting_the_stream_left)
        patch.set(backend.Stream, "cuda_stream", _noting_the_handle(backend.Stream.cuda_stream))
        if not _watched:
            propagation_hooks.use()
            _watch_with_blocks()
            if hasattr(getattr(torch, "accelerator", None), "set_stream"):
                patch.redirect(torch.accelerator, "set_stream", _noting_the_stream_left)
        _watched.add(backend)


def _watch_with_blocks() -> None:
    """`with stream:` switches in C++, and its class refuses `setattr`. So store as the C API allows extensions to."""
    if (leave := vars(torch.Stream).get("__exit__")) is not None:  # from torch 2.7
        [members] = gc.get_referents(vars(torch.Stream))
        _originals.append(leave)  # the interpreter's caches borrow their references
        members["__exit__"] = wraps(leave)(_noting_the_stream_left(leave))
        ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(torch.Stream)


_originals: list[object] = []


@unless_compiling
def _noting_the_stream_left(stock: Function) -> Function:
    def switch(*args: Any, **kwargs: Any) -> Any:
        if (used := lookup(_StreamsUsed)) is not None:
            used.leaving()
        return stock(*args, **kwargs)

    return switch


def _noting_the_handle(member: Any) -> property:
    @never_compiled
    def cuda_stream(stream: Any) -> Any:
        used = None if torch.compiler.is_dynamo_compiling() else lookup(_StreamsUsed)
        if used is not None and sys._getframe(1).f_code.co_name not in ("__hash__", "__repr__"):
            used.exposed(stream)
        return member.__get__(stream)

    return property(cuda_stream, doc=member.__doc__)
