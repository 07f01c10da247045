"""The tree of requests.

A job is a thread's work or a pool's task. Its `Flow` is made when it first sets something or hands work off, and so is
that of an event loop's task. The main thread's own work has none: what it sets is for everyone.
"""

import sys
import threading
from _thread import get_ident
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, finalize, ref

from ftsafe._overrides import propagation
from ftsafe._overrides.overrides import Overrides
from ftsafe._patching.patch import Function, Patch
from ftsafe._process.fork import LeafLock
from ftsafe._process.interrupts import suppress
from ftsafe._sync.request import NO_REQUEST, WhileInUse, blocks, current

Chain = tuple["Flow", ...]
"""A request and those that it is a part of, innermost first. It ends at a block that keeps the setting to itself."""
OnThread = Callable[[], AbstractContextManager[object]]

clock = count(1)
lock = LeafLock()
"""For the records of who has set what."""
setters: dict["Flow", None] = {}
"""The open flows that have set something."""


class Flow(Overrides):
    """Its `values` are what it has set, and its workers inherit them as they do any block's."""

    concerns_backward = False
    is_block = False

    def __init__(self, began: int = 0, is_over: Callable[[], bool] = bool) -> None:
        super().__init__()
        self.began, self.is_over, self.used_at = began or next(clock), is_over, 0
        self.outer: Chain = ()
        self.at_the_end: dict[Hashable, Callable[[bool], object]] = {}
        """By setting. Each is told whether the end is the request's own, and so may pass the value on."""
        self._on_threads: dict[Hashable, OnThread] = {}
        self._on_own_thread: dict[Hashable, ExitStack] = {}
        self._keys = {}

    def keeps(self, setting: object) -> bool:
        """Say whether nothing outside it sees what is set inside."""
        return False

    def begin(self, outer: Chain) -> None:
        self.outer = tuple(each for each in outer if each.is_open)
        _put_in_context(self.outer)
        self.open()
        self.on_close(self._let_go)

    def end(self) -> None:
        steps, self.at_the_end = self.at_the_end, {}
        try:
            self.close()
        finally:
            for step in list(steps.values()):
                step(True)

    def _let_go(self) -> None:
        setters.pop(self, None)
        steps, self.at_the_end, self.outer = self.at_the_end, {}, ()
        for step in list(steps.values()):  # only in a forked child that lacks its thread
            step(False)
        while self._on_own_thread:
            self._on_own_thread.popitem()[1].close()
        self._on_threads, self.in_other_threads = {}, None

    def need_on_threads(self, setting: Hashable, context: OnThread) -> None:
        """Have each thread that works for the flow be inside `context()`, for state that torch keeps by thread."""
        self._on_threads[setting], self.in_other_threads = context, self._on_a_worker
        self.concerns_backward = True
        self.catch_up()

    def catch_up(self) -> None:
        """A worker cannot do that for its request's thread, which does it once it has waited for the worker."""
        if self.thread == get_ident() and self.is_open:
            for setting in self._on_threads.keys() - self._on_own_thread.keys():
                self._on_own_thread.setdefault(setting, ExitStack()).enter_context(self._on_threads[setting]())

    @contextmanager
    def _on_a_worker(self) -> Iterator[None]:
        with ExitStack() as contexts:
            for context in list(self._on_threads.values()):
                contexts.enter_context(context())
            yield


class Block(Flow):
    """A stretch of one request that keeps the `settings` to itself, or with None all of them."""

    is_block = True

    def __init__(self, settings: frozenset[str] | None) -> None:
        super().__init__()
        self.settings = settings

    def keeps(self, setting: object) -> bool:
        return self.settings is None or setting in self.settings

    def begin_here(self) -> None:
        own_flow()  # first, so that it lies outside the block
        self.begin(flows_here())
        propagation.propagation_hooks.use_for(self)


def flows_here() -> Chain:
    return tuple([block for block in blocks.get() if isinstance(block, Flow) and block.is_open])


def chain_for(setting: str) -> Chain:
    """Return the flows for which the caller is about to make a setting. None of them means everyone."""
    _end_those_that_are_over()
    own_flow()
    chain: list[Flow] = []
    for flow in flows_here():
        if flow.keeps(setting):
            return (*chain, flow)
        chain += [flow] * (not flow.is_block)
    return tuple(chain)


def _end_those_that_are_over() -> None:
    """Nothing announces the end of a trio task or a foreign thread, and asyncio does so late."""
    for flow in [flow for flow in setters.copy() if flow.is_over()]:
        flow.end()


def block_of(chain: Chain) -> Flow | None:
    return chain[-1] if chain and chain[-1].is_block else None


def note_use() -> None:
    """The caller is calling a model or a tokenizer, so what it has set was meant for itself. Check `setters` first."""
    if "trio" in sys.modules:
        _end_those_that_are_over()
    for flow in flows_here():
        flow.used_at = next(clock)


class _Job:
    __slots__ = ("began", "flow", "outer")

    def __init__(self, outer: Chain, began: int) -> None:
        self.outer, self.began = outer, began
        self.flow: Flow | None = None


_FOR_EVERYONE = _Job((), 0)


class _ThisThread(threading.local):
    job: _Job | None = None


_this_thread = _ThisThread()
_of_tasks: WeakKeyDictionary[Any, Flow] = WeakKeyDictionary()


def own_flow() -> Flow | None:
    task = _running_task()
    flow = _flow_of_the_job() if task is None else _of_tasks.get(task) or _flow_for(task)
    if flow is not None and flow not in blocks.get():
        _put_in_context((flow, *flow.outer))  # it was made in a copy of the context
    return flow


def _put_in_context(flows: Chain) -> None:
    if missing := [flow for flow in flows if flow.is_open and flow not in blocks.get()]:
        blocks.set((*current(), *missing))


def _flow_of_the_job() -> Flow | None:
    if (job := _this_thread.job) is None:
        thread = threading.current_thread()
        if thread is threading.main_thread():
            return None
        job = _this_thread.job = _Job((), 0)  # it was started earlier, or by C code
        job.flow = Flow(is_over=lambda: not thread.is_alive())
        job.flow.begin(())
    if job.flow is None and job is not _FOR_EVERYONE:
        job.flow = Flow(job.began)
        job.flow.begin((*flows_here(), *(each for each in job.outer if each not in blocks.get())))
    return job.flow


def _running_task() -> Any:
    """The task that `asyncio.run` is given is the thread's own work."""
    if (loop := getattr(sys.modules.get("asyncio.events"), "_get_running_loop", bool)()) and (
        task := sys.modules["asyncio"].current_task(loop)
    ):
        waiters = (getattr(callback, "__name__", "") for callback, _ in getattr(task, "_callbacks", None) or ())
        return None if "_run_until_complete_cb" in waiters else task
    if (trio := sys.modules.get("trio.lowlevel")) and getattr(trio, "in_trio_task", lambda: True)():  # from 0.29
        with suppress(AttributeError, RuntimeError):
            return trio.current_task()
    return None


def _flow_for(task: Any) -> Flow:
    reference = ref(task)

    def is_over() -> bool:
        return (task := reference()) is None or (task.done() if hasattr(task, "done") else task.coro.cr_frame is None)

    flow = _of_tasks[task] = Flow(is_over=is_over)
    flow.begin(flows_here())
    if hasattr(task, "add_done_callback"):
        task.add_done_callback(lambda _: flow.end())
    else:
        finalize(task, flow.close).atexit = False
    return flow


def _as_a_job(function: Function, is_a_worker: bool) -> Function:
    """What a pool's worker sets outside its tasks, as in an initializer, is for everyone."""
    if not is_a_worker and NO_REQUEST not in blocks.get():
        own_flow()
    outer, began = None if is_a_worker else flows_here(), next(clock)

    def run_job(*args: Any, **kwargs: Any) -> Any:
        job = _FOR_EVERYONE if outer is None else _Job(outer, began)
        before, _this_thread.job = _this_thread.job, job
        try:
            return function(*args, **kwargs)
        finally:
            _this_thread.job = before
            if job.flow is not None:
                job.flow.end()

    return run_job


def _catch_up() -> None:
    if setters:
        for flow in flows_here():
            flow.catch_up()


class _Following(WhileInUse):
    def put_in_place(self) -> None:
        self._release_hooks = propagation.propagation_hooks.use()
        propagation.jobs.wrap, propagation.jobs.after_a_wait = _as_a_job, _catch_up

    def take_away(self) -> None:
        vars(propagation.jobs).clear()
        self._release_hooks()


_following = _Following()


def follow_flows(patch: Patch) -> None:
    patch.on_undo(_following.use())


def are_followed() -> bool:
    return propagation.jobs.wrap is not None
