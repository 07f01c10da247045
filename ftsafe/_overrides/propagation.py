"""Work handed off from inside a block sees the block's overrides while it is open, as on the stock libraries.

Otherwise `with init_empty_weights(): pool.map(build, ...)` would silently allocate real weights. While any block is
open, the standard library's ways to hand work off are redirected, and so are its ways to wait for that work, which
the wait-for graph has to know. `carry` serves all other ways.
"""

import _thread
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import wraps
from importlib import import_module
from multiprocessing.pool import ThreadPool
from threading import Thread
from typing import Any, ParamSpec, TypeVar
from weakref import finalize

from ftsafe._libraries import is_from_a_library
from ftsafe._patching.patch import Decorator, Function, innermost
from ftsafe._patching.redirect import Redirect
from ftsafe._sync import request
from ftsafe._sync.generators import POOLS
from ftsafe._sync.lock import Claim
from ftsafe._sync.request import Block, Scope, Stack, WhileInUse
from ftsafe._sync.waits import waiting_for

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_GO_BETWEENS = ("ftsafe._overrides.", "concurrent.futures.", "multiprocessing.", "threading")
WORK = "_ftsafe_work"

LOAN = Block()
"""Lies on top of the blocks that were lent, and not merely inherited: the work is a part of the holder's own."""
LOAN.is_open, LOAN.is_inherited = True, False
_FROM_A_HOLDER = Block()
"""Marks work that a lock's holder handed off without the lock. The holder may wait for it, so its own waits count."""
_FROM_A_HOLDER.is_open, _FROM_A_HOLDER.concerns_backward = True, False


class _Jobs:
    """For `_settings.flows`, which has to know where each piece of handed-off work begins and ends."""

    wrap: Callable[[Function, bool], Function] | None = None
    """Is given the work, and whether it is a pool's worker."""
    after_a_wait: Callable[[], object] = staticmethod(bool)

    def __call__(self, work: Function, *, is_a_worker: bool = False) -> Function:
        return work if (wrap := self.wrap) is None else wrap(work, is_a_worker)


jobs = _Jobs()


def carry(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Return `function` bound to the caller's blocks and locks: wherever it runs, it has those that are still open."""
    if not callable(function):
        raise TypeError(f"carry() takes a callable, not {function!r}")
    return wraps(function)(under(_lent(request.current()), function))


def inherited() -> Stack:
    """Return the blocks that work handed off by the calling request should see."""
    if not (stack := request.current()):
        return stack
    if not holds_a_lock(stack):
        return tuple([block for block in stack if block.is_inherited])
    if _is_library_at_work():
        return _lent(stack)
    return (*(block for block in stack if block.is_inherited and block is not _FROM_A_HOLDER), _FROM_A_HOLDER)


def holds_a_lock(stack: Stack) -> bool:
    return bool([block for block in stack if isinstance(block, Claim)])  # no generator: a loader asks for each weight


def _lent(stack: Stack) -> Stack:
    return (LOAN, *(block for block in stack if block is not LOAN)) if holds_a_lock(stack) else stack


def _is_library_at_work() -> bool:
    """Say whether a library is handing off. Its threads (a loader's, DataParallel's) do the caller's own work."""
    return is_from_a_library(_caller(_GO_BETWEENS))


def _caller(but_for: tuple[str, ...]) -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(but_for):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", ""))


def under(stack: Stack, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    def propagated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        result: Result = request.call_seeing(stack, function, args, kwargs)
        return result

    return propagated


def _once_under(stack: Stack, function: Function) -> Function:
    """`under`, for work that runs once, and so can keep the scopes that last until it has."""
    twins = {block: block.twin() for block in stack if isinstance(block, Scope) and block.lasts}
    if not twins:
        return under(stack, function)
    propagated = under(tuple(twins.get(block, block) for block in stack), function)  # type: ignore[call-overload]

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return propagated(*args, **kwargs)
        finally:
            end()

    closing = ExitStack()
    for twin in twins.values():
        closing.callback(twin.close)
    end = finalize(propagated, closing.close)  # or the work is dropped unrun
    return run


class Work:
    """Where a thread's or a future's work is running, for the wait-for graph."""

    def __init__(self, thread: int | None = None, workers: Collection[Thread] = ()) -> None:
        self._thread, self._workers = thread, workers

    @property
    def thread(self) -> int | None:
        """Work that has yet to start on a pool of one waits for whatever that worker is doing."""
        return self._thread or next((worker.ident for worker in list(self._workers)), None)

    @thread.setter
    def thread(self, thread: int | None) -> None:
        self._thread, self._workers = thread, ()

    def running(self, function: Function) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            self.thread = _thread.get_ident()
            try:
                return function(*args, **kwargs)
            finally:
                self.thread = None

        return run


def _start(start: Function) -> Function:
    def start_thread(thread: Thread, *args: Any, **kwargs: Any) -> Any:
        # Even with nothing to inherit: from 3.14 a thread may get a copy of the context, and so of its locks.
        if not (request.current() or jobs.wrap) or thread.ident is not None:
            return start(thread, *args, **kwargs)
        # A pool's worker, or a subclass such as a progress bar's monitor, is there to stay.
        is_a_worker = _caller((__name__, "threading")).startswith(POOLS)
        is_one_job = getattr(thread, "_target", None) and not is_a_worker
        own_run, run = vars(thread).get("run"), jobs(thread.run, is_a_worker=is_a_worker)
        run = (_once_under if is_one_job else under)(inherited(), run) if request.current() else run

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
            return start(thread, *args, **kwargs)
        except RuntimeError:  # no thread was started
            restore()
            raise

    return start_thread


def _submit(submit: Function) -> Function:
    def submit_task(pool: object, task: Function, /, *args: Any, **kwargs: Any) -> Any:
        # ThreadPool shares these methods with the process pool, whose tasks are pickled.
        if not (isinstance(pool, ThreadPool) or _runs_in_this_interpreter(pool)):
            return submit(pool, task, *args, **kwargs)
        task = jobs(task)
        if not request.current():
            return submit(pool, task, *args, **kwargs)
        work = Work(workers=getattr(pool, "_threads", ()) if getattr(pool, "_max_workers", 0) == 1 else ())
        task = work.running((under if isinstance(pool, ThreadPool) else _once_under)(inherited(), task))
        # A worker that starts now will also run other callers' tasks.
        result = request.call_seeing((), submit, (pool, task, *args), kwargs)
        if isinstance(result, Future):
            vars(result)[WORK] = work
        return result

    return submit_task


def _runs_in_this_interpreter(pool: object) -> bool:
    names = [base.__name__ for base in type(pool).__mro__]
    return isinstance(pool, ThreadPoolExecutor) and "InterpreterPoolExecutor" not in names


def _join(join: Function) -> Function:
    def join_thread(thread: Thread, timeout: float | None, *args: Any, **kwargs: Any) -> Any:
        try:
            if not thread.is_alive():  # another thread may have its id by now
                return join(thread, timeout, *args, **kwargs)
            with waiting_for(Work(thread.ident), timeout):
                return join(thread, timeout, *args, **kwargs)
        finally:
            jobs.after_a_wait()

    return join_thread


def _result(result: Function) -> Function:
    def wait_for_result(future: Future[Any], timeout: float | None, *args: Any, **kwargs: Any) -> Any:
        try:
            if WORK not in vars(future) or future.done():
                return result(future, timeout, *args, **kwargs)
            with waiting_for(vars(future)[WORK], timeout, raises=True):
                return result(future, timeout, *args, **kwargs)
        finally:
            del future  # its exception's traceback holds this frame
            jobs.after_a_wait()

    return wait_for_result


def _works_of(tasks: Iterable[Any]) -> list[Any]:
    return [work for task in tasks if type(work := getattr(task, WORK, None)) is Work]


def _wait(wait: Function) -> Function:
    def wait_for_futures(tasks: Iterable[Any], timeout: float | None, *args: Any, **kwargs: Any) -> Any:
        if not (works := _works_of(tasks := list(tasks))):
            return wait(tasks, timeout, *args, **kwargs)
        with waiting_for(works[0], timeout, *works[1:]):
            return wait(tasks, timeout, *args, **kwargs)

    return wait_for_futures


def _as_completed(as_completed: Function) -> Function:
    def each_as_completed(tasks: Iterable[Any], timeout: float | None, *args: Any, **kwargs: Any) -> Iterator[Any]:
        works, completed = _works_of(tasks := list(tasks)), as_completed(tasks, timeout, *args, **kwargs)
        del tasks  # the original lets go of each future as it yields it
        while works and holds_a_lock(request.current()):
            with waiting_for(works[0], timeout, *works[1:], raises=True):
                found = [next(completed, None)]
            if found[0] is None:
                return
            yield found.pop()
        yield from completed

    return each_as_completed


def _in_a_worker(run_sync: Function) -> Function:
    """anyio's and trio's workers get the context, but not what its scopes need on each thread."""

    def run_in_a_worker(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any) -> Any:
            with request.on_this_thread(request.current()):
                return job(*args)

        job = jobs(function)
        is_needed = any(isinstance(block, Scope) and block.in_other_threads for block in request.current())
        return run_sync(run if is_needed else job, *args, **kwargs)

    return run_in_a_worker


def follow_async_workers() -> None:
    """Cover anyio and trio, once the program has imported them."""
    for library in filter(sys.modules.__contains__, _uncovered.copy()):
        to_thread = import_module(f"{library}.to_thread")
        with WhileInUse.lock:
            if library in _uncovered:
                _uncovered.remove(library)
                propagation_hooks.add(to_thread, "run_sync", _in_a_worker)


_uncovered = {"anyio", "trio"}


class _Hooks(WhileInUse):
    def __init__(self) -> None:
        super().__init__()
        self._redirects: list[tuple[Redirect, Function]] = []

    def add(self, owner: object, name: str, decorator: Decorator) -> None:
        """Have `owner.name` behave as `decorator(original)` while any block is open."""
        # Innermost, because a tracer or mock that wraps it now may be gone later.
        redirect = Redirect(innermost(owner, name), lets_go=True)
        with self.lock:
            self._redirects.append((redirect, decorator(redirect.original)))
            if self._users:
                self.put_in_place()

    def put_in_place(self) -> None:
        for redirect, target in self._redirects:
            redirect.open(target)

    def take_away(self) -> None:
        for redirect, _ in self._redirects:
            redirect.close()


propagation_hooks = _Hooks()
propagation_hooks.add(Thread, "start", _start)
propagation_hooks.add(Thread, "join", _join)
propagation_hooks.add(ThreadPoolExecutor, "submit", _submit)
for _name in ("apply_async", "_map_async", "imap", "imap_unordered"):
    propagation_hooks.add(ThreadPool, _name, _submit)
for _name in ("result", "exception"):
    propagation_hooks.add(Future, _name, _result)
propagation_hooks.add(futures, "wait", _wait)
propagation_hooks.add(futures, "as_completed", _as_completed)


class HeldBlock(Claim):
    """A claim around code that is not ftsafe's, and so may hand work off and wait for it."""

    def acquire(self) -> None:
        super().acquire()
        propagation_hooks.use_for(self)


class InheritedBlock(HeldBlock):
    """One whose purpose is to change what the work inside it sees, so that work it hands off is inside it too."""

    is_inherited = True


class ExplicitBlock(HeldBlock):
    """One that the user asked for, to keep other threads out."""

    is_explicit = True
