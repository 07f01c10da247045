"""A task, which is also its own Future.

`concurrent.futures.wait` and `as_completed` read a future's `_condition`, `_state` and `_waiters`, so those stay.
But `_condition` is a bare lock: making and using a `threading.Condition` is most of what a stock task costs.
A task leaves PENDING under the scheduler's mutex, and reaches its final state under its own lock.
"""

import sysconfig
import time
from _thread import RLock
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from concurrent.futures._base import CANCELLED, CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from contextlib import nullcontext
from queue import Empty, SimpleQueue
from threading import local
from typing import Any, Generic, Protocol, TypeVar

from ftsafe._overrides.propagation import WORK, Work
from ftsafe._sync import request
from ftsafe._sync.waits import waiting_for
from ftsafe.pool.modes import Modes
from ftsafe.pool.streams import Origin, hand_over, tensors_in

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any], Modes, request.Stack, Any]
Queue = TypeVar("Queue")
Budget = TypeVar("Budget")

NAP = 0.05
"""The longest that a thread sleeps at a time in the pool, in seconds.

On a free-threaded build, an object whose last reference is dropped by another thread is freed by the thread that
made it, and only when that thread next runs. Asleep, a worker would keep its results and a submitter its arguments.
"""
IDLE_NAP = NAP if sysconfig.get_config_var("Py_GIL_DISABLED") else None
_ENDED = (FINISHED, CANCELLED, CANCELLED_AND_NOTIFIED)


class Alarm(SimpleQueue[None]):
    """What one thread sleeps on. Not a lock: free-threaded builds spin on those, which doubles a round trip."""

    __slots__ = ()

    def sleep(self, seconds: float | None) -> None:
        try:
            self.get(True, seconds)
        except Empty:
            return


class Owner(Protocol):
    """What a task needs of its scheduler."""

    def withdraw(self, task: Any) -> bool: ...


class _ThisThread(local):
    scheduler: Owner | None = None
    torch_device: Any = None


this_thread = _ThisThread()
"""Set on workers."""


def refuse_own_worker(scheduler: Owner | None, what: str) -> None:
    if scheduler is not None and this_thread.scheduler is scheduler:
        raise RuntimeError(
            f"a DevicePool worker cannot wait for {what}: it might be waiting for itself. "
            "Use add_done_callback, or a second pool."
        )


class _Waiters(list[Any]):
    """`concurrent.futures.wait` and `as_completed` announce themselves here before they block."""

    __slots__ = ("scheduler",)
    scheduler: Owner | None

    def append(self, waiter: Any) -> None:
        refuse_own_worker(self.scheduler, "a future of its own pool")
        super().append(waiter)


class Task(Future[Any], Generic[Queue, Budget]):
    """`lane` and `charged_to` are the scheduler's notes, and mean nothing here."""

    _condition: Any
    _waiters: _Waiters
    origins: Sequence[Origin] = ()
    result_device: Any = None
    """Set if a worker's stream may have allocated some of the result's tensors."""

    def __init__(self, scheduler: Owner, lane: Queue, nbytes: int, call: Call) -> None:
        self._condition = RLock()
        self._state = PENDING
        self._result = self._exception = None
        self._waiters = waiters = _Waiters()
        self._done_callbacks: list[Callable[[Future[Any]], object]] = []
        self._alarms: list[Alarm] = []
        self.scheduler = waiters.scheduler = scheduler
        self.lane = lane
        self.nbytes = nbytes
        self.call: Call | None = call
        self.charged_to: Budget | None = None
        self.number = 0
        self.work = Work()
        setattr(self, WORK, self.work)  # where `wait` and `as_completed` find it for the wait-for graph

    def result(self, timeout: float | None = None) -> Any:
        if self._state is not FINISHED:
            self._sleep(timeout)
        if self._state is FINISHED and self._exception is None:
            if self.result_device is not None:
                hand_over(tensors_in(self._result, modules=True), self.result_device)
            return self._result
        try:
            return super().result()
        finally:
            del self  # the exception's traceback holds this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._sleep(timeout)
        return super().exception()

    def cancel(self) -> bool:
        if self._state is PENDING and self.scheduler.withdraw(self):
            self.end(CANCELLED_AND_NOTIFIED)
        return self.cancelled()

    def set_result(self, result: object) -> None:
        raise InvalidStateError("only its pool completes a DevicePool future")

    def set_exception(self, exception: BaseException | None) -> None:
        self.set_result(None)

    def end(self, state: str = FINISHED, result: Any = None, error: BaseException | None = None) -> None:
        self.call, self.origins, self.work.thread = None, (), None
        with self._condition:
            self._result = result
            self._exception = error
            self._state = state
            waiters = self._waiters
            waiters.scheduler = None
            for waiter in waiters:
                if state is not FINISHED:
                    waiter.add_cancelled(self)
                elif error is None:
                    waiter.add_result(self)
                else:
                    waiter.add_exception(self)
        for alarm in self._alarms.copy():
            alarm.put(None)
        if self._done_callbacks:
            self._invoke_callbacks()  # type: ignore[attr-defined]

    def orphan(self, error: BaseException) -> None:
        """Fail in a forked child. Callbacks and waiters belong to the parent."""
        self._condition = RLock()
        if self._state not in _ENDED:
            self._exception, self._state = error, FINISHED

    def _sleep(self, timeout: float | None) -> None:
        if self._state in _ENDED:
            return
        if this_thread.scheduler is not None and (timeout is None or timeout > 0):
            refuse_own_worker(self.scheduler, "a future of its own pool")
        deadline = None if timeout is None else time.monotonic() + timeout
        alarm = Alarm()
        self._alarms.append(alarm)  # needs no lock: `end` sets the state before it reads this list
        # Only one who holds a lock can be in the task's way, and the graph would double the cost of a round trip.
        with waiting_for(self.work, timeout, raises=True) if request.current() else nullcontext():
            while self._state not in _ENDED:
                if deadline is None:
                    alarm.sleep(NAP)
                elif (left := deadline - time.monotonic()) > 0:
                    alarm.sleep(min(left, NAP))
                else:
                    self._alarms.remove(alarm)
                    raise TimeoutError
