"""Order by locks, queues and sockets.

Python's locks are C, and send no events, so the program is given ones that keep a clock. Conditions, semaphores,
events, barriers, queues and futures are built on them. A lock that a library or `logging` makes for its own tables
stays a plain one: it does order requests, but by chance, and would hide most races.
"""

import _thread
import queue
import socket
import sys
import threading
from collections.abc import Callable
from operator import getitem
from types import FrameType, FunctionType
from typing import Any
from weakref import WeakValueDictionary

from ftsafe._libraries import LIBRARIES
from ftsafe._patching.patch import Function, Patch
from ftsafe._patching.side_table import SideTable
from ftsafe._process.interrupts import suppress
from ftsafe.diagnose.detector.clocks import Channel
from ftsafe.diagnose.detector.events import at_return, at_start
from ftsafe.diagnose.detector.origins import module_of, origin_of

_PlainRLock, _PlainQueue = _thread.RLock, queue.SimpleQueue
_BUILDERS = ("threading", "queue", __name__)
_HOUSEKEEPERS = {*LIBRARIES, "ftsafe", "huggingface_hub", "tqdm", "triton", "numpy", "sympy", "jinja2", "regex"}
_HOUSEKEEPERS |= {"prometheus_client", "loguru", "structlog", "rich", "opentelemetry", "coverage", "_pytest"}
_ORDERERS = ("concurrent.futures._base", "multiprocessing.", "ftsafe.pool", "ftsafe.checkpoint", "ftsafe.stress.")

_channels = SideTable(Channel)
_connections: WeakValueDictionary[object, Channel] = WeakValueDictionary()
_sockets = SideTable(lambda: (Channel(), Channel()))


def _is_for_order(*, is_bare: bool = True) -> bool:
    """Say whether the program could rely on the lock or queue that is being made."""
    frame: FrameType = sys._getframe(1)
    while module_of(frame) in _BUILDERS and frame.f_back is not None:
        if frame.f_code.co_qualname == "Thread.__init__":
            return False
        is_bare &= frame.f_code.co_name != "__init__"
        frame = frame.f_back
    module = module_of(frame)
    if module.startswith(_ORDERERS):
        return True
    if module == "concurrent.futures.thread" or module.startswith(("importlib", "_frozen_importlib")):
        return False
    package = module.partition(".")[0]
    is_housekeeper = package in _HOUSEKEEPERS or package in sys.stdlib_module_names
    return not (is_bare and is_housekeeper) or origin_of(frame) == "user"


class _LikePlain(type):
    """A plain one passes for an instance too."""

    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or type(instance) is vars(cls).get("_plain")


def _class_of(self: object) -> type:
    """trio, for one, checks that its lock is the real thing."""
    kind: type = vars(type(self)).get("_plain", type(self))
    return kind


class Lock(metaclass=_LikePlain):
    _plain, _channel, _new_plain = _thread.LockType, Channel(), _thread.allocate_lock
    __class__ = property(_class_of)
    _lock: _thread.LockType

    def __new__(cls) -> Any:
        if not (cls._channel.is_on and _is_for_order()):
            return cls._new_plain()
        self = super().__new__(cls)
        self._lock, self._channel = cls._new_plain(), Channel()
        return self

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if is_held := self._lock.acquire(blocking, timeout):
            try:
                self._channel.acquire()
            except BaseException:  # Ctrl-C: the caller will never know that it had the lock
                self._lock.release()
                raise
        return is_held

    def release(self) -> None:
        try:
            self._channel.release()
        finally:
            self._lock.release()

    def locked(self) -> bool:
        if not (is_locked := self._lock.locked()):
            self._channel.acquire()
        return is_locked

    __enter__ = acquire_lock = acquire
    release_lock, locked_lock = release, locked

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def _at_fork_reinit(self) -> None:
        self._lock._at_fork_reinit()  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return repr(self._lock)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _pickled_as(self._lock)


class RLock(_PlainRLock, metaclass=_LikePlain):  # type: ignore[misc, valid-type]
    _plain, _channel = _PlainRLock, Channel()
    __class__ = property(_class_of)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if "_plain" in vars(cls) and not (cls._channel.is_on and _is_for_order()):
            return cls._plain()
        self = super().__new__(cls)
        self._channel = type(cls._channel)()
        return self

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if is_held := super().acquire(blocking, timeout):
            try:
                self._channel.acquire()
            except BaseException:
                super().release()
                raise
        return bool(is_held)

    def release(self) -> None:
        try:
            self._channel.release()
        finally:
            super().release()

    __enter__ = acquire

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def _release_save(self) -> Any:
        self._channel.release()
        return super()._release_save()

    def _acquire_restore(self, saved: Any) -> None:
        super()._acquire_restore(saved)
        self._channel.acquire()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _pickled_as(_PlainRLock())


def _pickled_as(plain: object) -> Any:
    """Be pickled as the plain lock is: not at all, except by dill, which knows it by its exact type."""
    return getitem, ([plain], 0)


class SimpleQueue(_PlainQueue[Any], metaclass=_LikePlain):  # type: ignore[misc, valid-type]
    _plain, _channel = _PlainQueue, Channel()
    __class__ = property(_class_of)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if "_plain" in vars(cls) and not (cls._channel.is_on and _is_for_order(is_bare=False)):
            return cls._plain()
        self = super().__new__(cls)
        self._channel = type(cls._channel)()
        return self

    def put(self, item: object, block: bool = True, timeout: float | None = None) -> None:
        self._channel.release()
        super().put(item, block, timeout)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        item = super().get(block, timeout)
        self._channel.acquire()
        return item

    def empty(self) -> bool:
        return not self.qsize()

    def qsize(self) -> int:
        size: int = super().qsize()
        self._channel.acquire()
        return size

    def put_nowait(self, item: object) -> None:
        SimpleQueue.put(self, item)

    def get_nowait(self) -> Any:
        return SimpleQueue.get(self, False)


@at_start("threading", "Event.set")
def _raising_the_flag(frame: FrameType) -> None:
    _channel_of_event(frame).release()


@at_return("threading", "Event.is_set")
def _saw_the_flag(frame: FrameType, is_set: object) -> None:
    """It takes no lock, so it may see the flag before `set` has released its own."""
    _channel_of_event(frame).acquire()


def _channel_of_event(frame: FrameType) -> Channel:
    lock = getattr(vars(frame.f_locals["self"]).get("_cond"), "_lock", None)
    return lock._channel if type(lock) is Lock else Channel()


@at_start("multiprocessing.connection", "Connection._send_bytes")
@at_start("filelock._api", "BaseFileLock.release")
def _released_outside(frame: FrameType) -> None:
    _outside[module_of(frame)].release()


@at_return("multiprocessing.connection", "Connection._recv_bytes")
@at_return("filelock._api", "BaseFileLock.acquire")
def _acquired_outside(frame: FrameType, result: object) -> None:
    _outside[module_of(frame)].acquire()


_outside = {"multiprocessing.connection": Channel(), "filelock._api": Channel()}
"""One for all of a kind: which two of these objects are the ends of one thing is known only to the system."""


@at_return("multiprocessing.synchronize", "SemLock._make_methods")
def _made_a_process_lock(frame: FrameType, result: object) -> None:
    lock = frame.f_locals["self"]
    channel = _channels[lock]
    lock.acquire, lock.release = _then_acquiring(lock.acquire, channel), _first_releasing(lock.release, channel)


@at_return("multiprocessing.synchronize", "SemLock.__enter__")
def _entered_a_process_lock(frame: FrameType, result: object) -> None:
    _channels[frame.f_locals["self"]].acquire()


@at_start("multiprocessing.synchronize", "SemLock.__exit__")
def _leaving_a_process_lock(frame: FrameType) -> None:
    _channels[frame.f_locals["self"]].release()


def _then_acquiring(function: Function, channel: Channel | Callable[[Any], Channel]) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        (channel(args[0]) if callable(channel) else channel).acquire()
        return result

    return call


def _first_releasing(function: Function, channel: Channel | Callable[[Any], Channel]) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        (channel(args[0]) if callable(channel) else channel).release()
        return function(*args, **kwargs)

    return call


def _directions_of(end: socket.socket) -> tuple[Channel, Channel]:
    """Return what it sends into and what it receives from. A client outside the process orders nothing."""
    if (found := _sockets.get(end)) is None:
        found = Channel(), Channel()
        with suppress(OSError, TypeError):
            near, far = end.getsockname(), end.getpeername()
            found = _connections.setdefault((near, far), found[0]), _connections.setdefault((far, near), found[1])
        found = _sockets.setdefault(end, found)
    return found


@at_return("socket", "socketpair")
def _made_a_pair(frame: FrameType, ends: tuple[socket.socket, socket.socket]) -> None:
    there, back = _sockets[ends[0]]
    # A loop is woken through such a pair, which by itself tells it nothing.
    is_a_loops_own = frame.f_back is not None and module_of(frame.f_back).startswith("asyncio.")
    _sockets.setdefault(ends[1], (Channel(), Channel()) if is_a_loops_own else (back, there))


def put_in_place(patch: Patch) -> None:
    for owner, name in (threading, "Lock"), (_thread, "allocate_lock"):
        patch.set(owner, name, Lock)
    for owner, name in (threading, "_CRLock"), (_thread, "RLock"):
        patch.set(owner, name, RLock)
    patch.set(queue, "SimpleQueue", SimpleQueue)
    for name in filter(vars(socket.SocketType).__contains__, ("send", "sendall", "sendmsg")):
        patch.set(
            socket.socket, name, _first_releasing(getattr(socket.socket, name), lambda end: _directions_of(end)[0])
        )
    for name in ("recv", "recv_into"):
        patch.set(
            socket.socket, name, _then_acquiring(getattr(socket.socket, name), lambda end: _directions_of(end)[1])
        )


ENTRIES: list[Function] = [_is_for_order, Channel.acquire, Channel.release]
ENTRIES += [each for kind in (Lock, RLock, SimpleQueue) for each in vars(kind).values() if type(each) is FunctionType]
"""Where the program's own calls come in."""
