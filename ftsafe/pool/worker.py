"""A worker thread's life: settle on a device, warm up, then run tasks until the pool closes."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from ftsafe._devices.oom import annotate
from ftsafe._sync import request
from ftsafe._torch.cuda import cuda_like
from ftsafe._torch.thread_modes import set_grad_enabled
from ftsafe.pool.devices import Device, PoolTask, WorkerRecord
from ftsafe.pool.janitor import Janitor, is_from_a_capture
from ftsafe.pool.modes import WorkerModes, fix_intra_op_threads, under_modes
from ftsafe.pool.scheduler import Scheduler, logger
from ftsafe.pool.streams import Origin, hand_over, tensors_in, wait_on_host
from ftsafe.pool.task import IDLE_NAP, NAP, this_thread
from ftsafe.pool.worker_stream import WorkerStream

Warmup = Callable[[Any], object]

# After one of these, every later call to the device fails until the process ends.
_STICKY_ERRORS = (
    "device-side assert",
    "an illegal memory access",
    "an illegal instruction",
    "cuda error: misaligned address",
    "unspecified launch failure",
    "uncorrectable ecc error",
)


class Worker(WorkerRecord):
    def __init__(self, scheduler: Scheduler, device: Device, janitor: Janitor) -> None:
        super().__init__(device)
        self.ready: Future[None] = Future()
        self._scheduler = scheduler
        self._janitor = janitor
        self._stream: WorkerStream | None = None

    def start(self, intra_op_threads: int | None, warmup: Warmup | None, origins: Sequence[Origin]) -> None:
        # A daemon, so that the pool stays usable until the last other thread ends. An exit handler then drains it.
        arguments = intra_op_threads, warmup, origins
        thread = threading.Thread(target=self._live, args=arguments, name=self.name, daemon=True)
        with request.seeing(()):
            thread.start()
        self.thread = thread

    def _live(self, intra_op_threads: int | None, warmup: Warmup | None, origins: Sequence[Origin]) -> None:
        scheduler, device = self._scheduler, self.device
        this_thread.scheduler, this_thread.torch_device = scheduler, device.torch_device
        try:
            fix_intra_op_threads(intra_op_threads)
            device.make_current()
            if (backend := cuda_like(device.type)) is not None:
                self._stream = WorkerStream(backend, device.torch_device)
            if warmup is not None:
                self._follow(origins)
                warmup(device.torch_device)
                self._wait_for_device()
            modes = WorkerModes(device.type)  # what the warm-up set is meant for every task
        except BaseException as error:
            error.add_note(f"while starting the DevicePool worker {self.name}")
            self.ready.set_exception(error)
            return
        self.ready.set_result(None)

        while True:
            task = scheduler.take(self)
            if task is not None:
                try:
                    try:
                        self._run(task)
                    finally:
                        modes.restore()
                except BaseException:  # a future lets SystemExit and its like through from a callback
                    logger.exception("a callback of a DevicePool future raised")
                del task
            elif not scheduler.is_closed:
                self.sleep(IDLE_NAP)
            elif scheduler.has_unstarted_for(device):  # waiting for room, and may yet be charged to this device
                self.sleep(NAP)
            else:
                return

    def _run(self, task: PoolTask) -> None:
        assert task.call is not None
        result = error = in_use = None
        task.set_running_or_notify_cancel()
        task.work.thread = threading.get_ident()
        is_accelerator = self.device.backend is not None
        try:
            if self._stream is not None:
                # The device may read these after the function has returned, even if that has emptied a list of them.
                in_use = task.call[:3], tensors_in(task.call[1:3])
            result = self._call(task)
        except BaseException as raised:
            error = raised
            _explain_if_out_of_memory(error)
        if is_accelerator and (error := self._finish_device_work(error)) is not None:
            result = None
        elif self._stream is not None:
            self._hand_over(task, result, in_use)
        del in_use

        # All of this first, so that whoever the future wakes sees it.
        if task.nbytes:
            self._scheduler.refund(task)
        self._ending, self.task = task, None
        if error is None:
            self.done += 1
        else:
            self.failed += 1
        try:
            task.end(result, error)
        finally:
            del task, result, error  # a traceback holds this frame
            self._ending = None
        if is_accelerator:
            self._janitor.task_ended(self.device.type)

    def _call(self, task: PoolTask) -> Any:
        assert task.call is not None
        function, args, kwargs, modes, scopes, after = task.call
        task.call, origins = None, task.origins
        del task  # or the task's error would refer back to it, through this frame
        if origins or self._stream:
            scopes = (*self._follow(origins), *scopes)
        if after is not None:
            self._wait_for(after)
        if scopes or (modes is not True and modes is not False):
            with under_modes(modes), request.seeing(scopes):
                return function(*args, **kwargs)
        set_grad_enabled(modes)
        return function(*args, **kwargs)

    def _follow(self, origins: Sequence[Origin]) -> request.Stack:
        wait_on_host(origins, but_for=self.device.torch_device)
        return () if self._stream is None else (self._stream.begin(origins),)

    def _hand_over(self, task: PoolTask, result: object, arguments: object) -> None:
        try:
            results = tensors_in(result, modules=True)
            hand_over(results + tensors_in(arguments), self.device.torch_device, task.origins)
            task.result_device = self.device.torch_device if results else None
        except Exception:  # the task's objects are anything at all, and its future must complete
            logger.warning("could not find the tensors that a DevicePool task returned", exc_info=True)

    def _wait_for_device(self) -> None:
        if self._stream is None:
            self.device.synchronize()
        else:
            self._stream.finish()

    def _wait_for(self, event: Any) -> None:
        if hasattr(event, "synchronize"):
            event.synchronize()
            return
        while not event.wait(NAP):
            if self._scheduler.fault:
                raise self._scheduler.broken()
            if self._scheduler.is_abandoned:
                raise CancelledError("the pool was shut down while this task waited for its event")

    def _finish_device_work(self, error: BaseException | None) -> BaseException | None:
        """Wait for the device, and return the error that the task's future should have."""
        if not _is_sticky(error):
            try:
                self._wait_for_device()
                return error
            except Exception as late:
                if is_from_a_capture(late):
                    return error or late
                late.__context__ = late.__context__ or error
                error = late
        assert error is not None
        return error if self._scheduler.break_down(self.device, error) else self._scheduler.broken()


def _is_sticky(error: BaseException | None) -> bool:
    return any(sign in _message(error) for sign in _STICKY_ERRORS)


def _message(error: BaseException | None) -> str:
    """Not `str(error)`, which a user's exception may override with something that raises."""
    if isinstance(error, RuntimeError) and error.args and isinstance(text := error.args[0], str):
        return text.lower()
    return ""


def _explain_if_out_of_memory(error: BaseException) -> None:
    if isinstance(error, MemoryError) or "memory" in _message(error):
        try:
            annotate(error)
        except Exception:  # memory is short, and the task's own error matters more
            logger.debug("could not explain an out-of-memory error", exc_info=True)
