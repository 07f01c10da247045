"""A server's requests, which share an event loop and its workers.

A loop runs one thing at a time, so its tasks count as one actor: they may order each other by any plain variable. But
then a request that arrives after another has ended would come after it, which is luck. So each of uvicorn's requests is
an actor of its own. It knows all that its loop knows, and tells the loop only when it signals another task.
"""

import sys
from types import FrameType, ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch
from ftsafe._patching.side_table import SideTable
from ftsafe.diagnose.detector import clocks
from ftsafe.diagnose.detector.clocks import Actor, Channel
from ftsafe.diagnose.detector.events import at_return, at_start
from ftsafe.diagnose.detector.handoffs import begin_job, end_job, hand_off
from ftsafe.diagnose.detector.origins import module_of, outward

_FRAMEWORKS = ("uvicorn", "starlette", "fastapi")
_ANYIO = "anyio._backends._asyncio"
_limiters = SideTable(Channel)


@at_start("uvicorn.protocols.http.h11_impl", "RequestResponseCycle.run_asgi")
@at_start("uvicorn.protocols.http.httptools_impl", "RequestResponseCycle.run_asgi")
def _request_begins(frame: FrameType) -> None:
    here = clocks.line()
    (request := Actor(here.own.thread)).follow(clocks.current())
    clocks.served.set((request, here.key))


@at_return("uvicorn.protocols.http.h11_impl", "RequestResponseCycle.run_asgi")
@at_return("uvicorn.protocols.http.httptools_impl", "RequestResponseCycle.run_asgi")
def _request_ends(frame: FrameType, result: object) -> None:
    if (request := clocks.served.get()) is not None:
        request[0].retire(clocks.line().ended)


@at_start("uvicorn.lifespan.on", "LifespanOn.shutdown")
@at_return("uvicorn.server", "Server.shutdown")
def _server_has_drained(frame: FrameType, result: object = None) -> None:
    here = clocks.line()
    here.running.acquire(here.ended)


@at_start("asyncio.locks", "Lock.release", "Semaphore.release", "Event.set", "Condition.notify")
@at_start("asyncio.queues", "Queue.put_nowait", "Queue.task_done")
@at_start("asyncio.tasks", "create_task", "ensure_future")
@at_start("asyncio.taskgroups", "TaskGroup.create_task")
@at_start("asyncio.base_events", "BaseEventLoop.create_task", "BaseEventLoop.call_soon", "BaseEventLoop.call_at")
@at_start(_ANYIO, "Lock.release", "Semaphore.release", "CapacityLimiter.release_on_behalf_of")
@at_start("anyio.streams.memory", "MemoryObjectSendStream.send_nowait")
def _signalling(frame: FrameType) -> None:
    here = clocks.line()
    if clocks.served.get() is None or (request := clocks.current()) is here.running:
        return
    for each in outward(frame):
        module = module_of(each)
        if module == __name__ or each.f_code.co_qualname == "Handle._run":  # only waking up, or waiting for a worker
            return
        if not module.startswith(("asyncio.", "anyio.")):
            if not module.startswith(_FRAMEWORKS):
                here.running.follow(request)
            return


def _as_a_job(run_in_worker: Function) -> Function:
    async def run_as_a_job(backend: Any, function: Function, args: Any, *options: Any, **named: Any) -> Any:
        limiter = named.get("limiter") or next(iter(options[1:]), None) or backend.current_default_thread_limiter()
        one_at_a_time = _limiters[limiter] if limiter.total_tokens == 1 else Channel()
        handoff = hand_off(sys._getframe())

        def job(*args: Any) -> Any:
            actor = begin_job(handoff)
            actor.acquire(one_at_a_time)
            try:
                return function(*args)
            finally:
                actor.release(one_at_a_time)
                actor.release(handoff.ended)
                end_job()

        try:
            return await run_in_worker(backend, job, args, *options, **named)
        finally:
            handoff.ended.acquire()

    return run_as_a_job


def _follow_anyio(module: ModuleType, patch: Patch) -> None:
    patch.wrap(module.AsyncIOBackend, "run_sync_in_worker_thread", _as_a_job)


ON_IMPORT = {_ANYIO: _follow_anyio}
