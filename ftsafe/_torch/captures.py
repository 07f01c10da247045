"""One lock for each device: a graph capture holds it alone, and calls that would spoil one share it.

A capture belongs to its thread, as it does for CUDA, so its claim is kept out of the request. That also leaves a
captured `backward()` on autograd's thread, whose cuDNN caches the warm-up has filled.
"""

from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context

from ftsafe._sync.lock import EXCLUSIVE, SHARED, Claim, Lock
from ftsafe._sync.waits import waiting_for
from ftsafe._torch.cuda import cuda_like, may_be_autograds_thread


class _Device:
    def __init__(self, name: str) -> None:
        self.lock = Lock(f"the graph capture on {name}")
        self.capturers: set[int] = set()
        self.thread: int | None = None
        """Autograd's thread for this device, once that has come to the lock."""

    @property
    def is_mine(self) -> bool:
        return get_ident() in self.capturers

    def claim(self, is_capture: bool, what: str) -> Claim:
        if may_be_autograds_thread():
            self.thread = get_ident()
        return self.lock.hold(EXCLUSIVE if is_capture else SHARED, what)


_devices: dict[tuple[str, int], _Device] = {}


def _device(device_type: str, index: int) -> _Device:
    key = device_type, index
    return _devices.get(key) or _devices.setdefault(key, _Device(f"{device_type}:{index}"))


def begin(device_type: str, index: int) -> Callable[[], object]:
    """Wait for this thread's turn to capture. Return the step that ends it, which any thread may take."""
    device = _device(device_type, index)
    if device.is_mine:
        return lambda: None
    claim, thread = device.claim(True, "a graph capture"), get_ident()

    def end() -> None:
        device.capturers.discard(thread)
        claim.release()

    try:
        copy_context().run(claim.acquire)
        device.capturers.add(thread)
    except BaseException:
        end()
        raise
    return end


def between_captures(device_type: str, index: int, what: str) -> AbstractContextManager[object]:
    """Wait out another thread's capture, and keep a new one from beginning. Work in the capture itself passes."""
    device = _device(device_type, index)
    if device.capturers and (device.is_mine or cuda_like(device_type).is_current_stream_capturing()):
        return nullcontext()
    return device.claim(False, what)


def is_underway(device_type: str) -> bool:
    return any(device.capturers for (kind, _), device in _devices.copy().items() if kind == device_type)


def is_underway_elsewhere(device_type: str) -> bool:
    devices = (device for (kind, _), device in _devices.copy().items() if kind == device_type)
    return any(device.capturers and not device.is_mine for device in devices)


def is_capturing_here() -> bool:
    return any(device.is_mine for device in _devices.copy().values())


@contextmanager
def waiting_for_autograd() -> Iterator[None]:
    """Around a captured `backward()`: another's may be on autograd's thread already, waiting for this capture."""
    first, *others = _devices.copy().values()
    with waiting_for(first, None, *others):
        yield
