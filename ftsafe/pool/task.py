"""A task, which is also its own Future.

Its `stage` is the scheduler's, and changes under its mutex. Whoever moves it out of WAITING completes the future.
"""

import sysconfig
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from concurrent.futures._base import CANCELLED
from contextlib import nullcontext
from threading import local
from typing import Any, Generic, Protocol, TypeVar

from ftsafe._overrides.propagation import Work, jobs
from ftsafe._process.interrupts import pass_on_interruption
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
WAITING, TAKEN, WITHDRAWN = "waiting", "taken", "withdrawn"


class Owner(Protocol):
    """What a task needs of its scheduler."""

    def withdraw(self, task: Any) -> None: ...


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
    """`concurrent.futures.wait` and `as_completed` announce themselves here before they block, and nowhere else."""

    __slots__ = ("scheduler",)
    scheduler: Owner | None

    def append(self, waiter: Any) -> None:
        refuse_own_worker(self.scheduler, "a future of its own pool")
        super().append(waiter)


class Task(Future[Any], Generic[Queue, Budget]):
    """`lane` and `charged_to` are the scheduler's notes, and mean nothing here."""

    _waiters: _Waiters
    origins: Sequence[Origin] = ()
    result_device: Any = None
    """Set if a worker's stream may have allocated some of the result's tensors."""

    def __init__(self, scheduler: Owner, lane: Queue, nbytes: int, call: Call) -> None:
        super().__init__()
        self._waiters = waiters = _Waiters()
        self.scheduler = waiters.scheduler = scheduler
        self.lane, self.nbytes, self.stage, self.number = lane, nbytes, WAITING, 0
        self.call: Call | None = call
        self.charged_to: Budget | None = None
        self._outcome: tuple[Any, BaseException | None] | None = None
        self.work = Work()

    @property
    def _ftsafe_work(self) -> Work:
        """Where `wait` and `as_completed` find it. In `vars`, each of `_sleep`'s naps would count as a wait."""
        return self.work

    def result(self, timeout: float | None = None) -> Any:
        try:
            if self._outcome is None or not self.done():
                self._sleep(timeout)
            jobs.after_a_wait()
            if self._outcome is None or self._outcome[1] is not None:
                return super().result()
            if self.result_device is not None:
                hand_over(tensors_in(self._outcome[0], modules=True), self.result_device)
            return self._outcome[0]
        finally:
            del self  # an exception's traceback holds this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._sleep(timeout)
        return super().exception()

    def cancel(self) -> bool:
        try:
            self.scheduler.withdraw(self)
            return self.end_if_withdrawn()
        except BaseException:  # an interruption must not leave it withdrawn and pending
            self.end_if_withdrawn()
            raise

    def running(self) -> bool:
        return self.stage is TAKEN and not self.done()

    def set_result(self, result: object) -> None:
        raise InvalidStateError("only its pool completes a DevicePool future")

    def set_exception(self, exception: BaseException | None) -> None:
        self.set_result(None)

    def end(self, result: Any = None, error: BaseException | None = None) -> None:
        self._let_go()
        self._outcome = result, error
        super().set_result(result) if error is None else super().set_exception(error)

    def end_if_withdrawn(self) -> bool:
        """It may be called again, and from several threads."""
        if self.stage is not WITHDRAWN:
            return False
        self._let_go()
        super().cancel()
        self._wake_waiters()
        return True

    def _wake_waiters(self) -> None:
        """A stock pool does this when a worker comes to the cancelled task. Here none will."""
        with self._condition:
            if self._state == CANCELLED:
                self.set_running_or_notify_cancel()

    def _invoke_callbacks(self) -> None:
        if self.stage is WITHDRAWN:  # first, since a callback may wait for this future
            self._wake_waiters()
        super()._invoke_callbacks()  # type: ignore[misc]

    def orphan(self, error: BaseException) -> None:
        """Fail in a forked child, unless it had ended. Its lock, callbacks and waiters belong to the parent."""
        super().__init__()
        self.stage, self._waiters = TAKEN, _Waiters()
        self.end(*self._outcome or (None, error))

    def _let_go(self) -> None:
        self.call, self.origins, self.work.thread, self._waiters.scheduler = None, (), None, None

    def _sleep(self, timeout: float | None) -> None:
        if this_thread.scheduler is not None and (timeout is None or timeout > 0):
            refuse_own_worker(self._waiters.scheduler, "a future of its own pool")
        left = float("inf") if timeout is None else timeout
        deadline = time.monotonic() + left
        # Only one who holds a lock can be in the task's way, and the graph would double the cost of a round trip.
        with waiting_for(self.work, timeout, raises=True) if request.current() and not self.done() else nullcontext():
            while True:
                try:
                    super().exception(min(left, NAP))
                    return
                except TimeoutError as error:
                    pass_on_interruption(error)
                    if (left := deadline - time.monotonic()) <= 0:
                        raise
