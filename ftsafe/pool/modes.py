"""torch's per-thread settings: grad, inference and autocast modes, and the number of intra-op threads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import call
from threading import Thread
from typing import Any, NamedTuple

import torch

from ftsafe._process.fork import LeafLock
from ftsafe._sync import request
from ftsafe._torch.cuda import plug_in_type
from ftsafe._torch.thread_modes import is_any_autocast_enabled, thread_modes


class SpecialModes(NamedTuple):
    grad: bool
    inference: bool
    autocast_dtypes: dict[str, Any]
    autocast_cache: bool


Modes = bool | SpecialModes
"""In the usual case, just whether grad is enabled."""

_AUTOCAST_TYPES = ("cpu", "cuda", "xpu", "mps")
_has_mps: bool = torch.backends.mps.is_built()
_is_inference_mode_enabled = torch.is_inference_mode_enabled
_is_grad_enabled = torch.is_grad_enabled
_default_threads_lock = LeafLock()


def current_modes() -> Modes:
    grad: bool = _is_grad_enabled()
    if _is_inference_mode_enabled() or is_any_autocast_enabled() or (_has_mps and torch.is_autocast_enabled("mps")):
        types = filter(torch.is_autocast_enabled, (*_AUTOCAST_TYPES, plug_in_type()))
        dtypes = {device_type: torch.get_autocast_dtype(device_type) for device_type in types}
        return SpecialModes(grad, _is_inference_mode_enabled(), dtypes, torch.is_autocast_cache_enabled())
    return grad


@contextmanager
def under_modes(modes: Modes) -> Iterator[None]:
    with ExitStack() as stack:
        if isinstance(modes, SpecialModes):
            stack.enter_context(torch.inference_mode(modes.inference))  # first, because it sets the grad mode too
            for device_type, dtype in modes.autocast_dtypes.items():
                stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=modes.autocast_cache))
        stack.enter_context(torch.set_grad_enabled(modes.grad if isinstance(modes, SpecialModes) else modes))
        yield


class WorkerModes:
    """The calling thread's modes as they are now, so that what a task leaves on can be undone."""

    def __init__(self, device_type: str) -> None:
        device_types = {"cpu", "cuda", *filter(torch.amp.is_autocast_available, [device_type])}
        modes = [*thread_modes(device_types), (torch.get_num_threads, fix_intra_op_threads)]
        self._readers, self._writers = zip(*modes, strict=True)
        self._values = list(map(call, self._readers))
        self._blocks = request.blocks.get()

    def restore(self) -> None:
        if request.blocks.get() is not self._blocks:
            request.blocks.set(self._blocks)
        if list(map(call, self._readers)) != self._values:
            for read, write, value in zip(self._readers, self._writers, self._values, strict=True):
                if read() != value:
                    write(value)


def fix_intra_op_threads(count: int | None) -> None:
    """Give the calling thread `count` intra-op threads, or the default for None.

    A thread takes the process's default when it first asks for its number, overwriting any it was given before.
    Setting a thread's number also sets that default, so a thread with nothing to lose puts the default back. An
    unrelated thread that first uses torch in that instant gets `count` too.
    """
    with _default_threads_lock:
        default = torch.get_num_threads()
        if count not in (None, default):
            torch.set_num_threads(count)
            restorer = Thread(target=torch.set_num_threads, args=(default,), name="ftsafe-restore-threads")
            restorer.start()
            restorer.join()
