"""Work handed off from inside a block sees the block's overrides while it is open, as on the stock libraries.

Otherwise `with init_empty_weights(): pool.map(build, ...)` would silently allocate real weights. The standard
library's ways to hand work off are redirectd while any block is open; `carry` serves all others.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from multiprocessing.pool import ThreadPool
from threading import Thread
from typing import Any, ParamSpec, TypeVar

from ftsafe._patching.patch import Function, innermost
from ftsafe._patching.redirect import Redirect
from ftsafe._sync import request
from ftsafe._sync.request import Block, WhileInUse

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_LIBRARIES = ("torch", "accelerate", "transformers", "peft", "diffusers")
_GO_BETWEENS = ("ftsafe._overrides.", "concurrent.futures.", "multiprocessing.", "threading")


def carry(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Return `function` bound to the caller's open scopes: wherever it runs, it sees those that are still open.

    It also shares the caller's `device_lock` and `exclusive` blocks. `Thread`, `ThreadPoolExecutor`,
    `ThreadPool` and `DevicePool` carry scopes by themselves, but not those two locks.
    """
    if not callable(function):
        raise TypeError(f"carry() takes a callable, not {function!r}")
    return wraps(function)(under(request.current(), function))


def inherited() -> tuple[Block, ...]:
    """Return the layers that work handed off by the calling thread should see."""
    stack = request.current()
    if not stack or not any(layer.is_lock for layer in stack) or _is_library_at_work():
        return stack
    return tuple(layer for layer in stack if not layer.is_lock)


def _is_library_at_work() -> bool:
    """Say whether a library is handing off. Its threads (a loader's, DataParallel's) do the caller's own work."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def under(stack: tuple[Block, ...], function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    def carried(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with request.seeing(stack):
            return function(*args, **kwargs)

    return carried


def _start_inheriting(start: Function) -> Function:
    def start_thread(thread: Thread) -> None:
        stack = inherited()
        if not stack or thread.ident is not None:
            return start(thread)  # type: ignore[no-any-return]
        own_run, run = vars(thread).get("run"), under(stack, thread.run)

        def restore() -> None:
            if own_run is None:
                vars(thread).pop("run", None)
            else:
                vars(thread)["run"] = own_run

        def run_inheriting() -> None:
            restore()
            run()

        vars(thread)["run"] = run_inheriting
        try:
            return start(thread)  # type: ignore[no-any-return]
        except RuntimeError:  # no thread was started
            restore()
            raise

    return start_thread


def _submit_inheriting(submit: Function) -> Function:
    def submit_task(pool: object, task: Function, /, *args: Any, **kwargs: Any) -> Any:
        stack = inherited()
        # ThreadPool shares these methods with the process pool, whose tasks are pickled.
        if not stack or not (isinstance(pool, ThreadPool) or _runs_in_this_interpreter(pool)):
            return submit(pool, task, *args, **kwargs)
        with request.seeing(()):  # a worker that starts now will also run other callers' tasks
            return submit(pool, under(stack, task), *args, **kwargs)

    return submit_task


def _runs_in_this_interpreter(pool: object) -> bool:
    return isinstance(pool, ThreadPoolExecutor) and all(
        base.__name__ != "InterpreterPoolExecutor" for base in type(pool).__mro__
    )


class _StandardLibraryRedirects(WhileInUse):
    def __init__(self) -> None:
        super().__init__()
        self._redirects = []
        for owner, name, decorator in [
            (Thread, "start", _start_inheriting),
            (ThreadPoolExecutor, "submit", _submit_inheriting),
            *(
                (ThreadPool, name, _submit_inheriting)
                for name in ("apply_async", "_map_async", "imap", "imap_unordered")
            ),
        ]:
            redirect = Redirect(innermost(owner, name))  # a tracer or mock that wraps it now may be gone later
            self._redirects.append((redirect, decorator(redirect.original)))

    def put_in_place(self) -> None:
        for redirect, target in self._redirects:
            redirect.open(target)

    def take_away(self) -> None:
        for redirect, _ in self._redirects:
            redirect.close()


propagation_hooks = _StandardLibraryRedirects()
