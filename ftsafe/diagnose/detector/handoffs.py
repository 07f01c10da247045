"""Order by threads, pools, event loops, deques and ftsafe's blocks."""

from collections import deque
from collections.abc import Callable
from types import FrameType, MethodDescriptorType, ModuleType
from typing import Any, NamedTuple

from ftsafe._patching.patch import Function, Patch
from ftsafe._patching.side_table import SideTable
from ftsafe._sync.lock import Claim
from ftsafe.diagnose.detector import clocks
from ftsafe.diagnose.detector.clocks import Actor, Channel, Place
from ftsafe.diagnose.detector.events import Plan, at_return, at_start, planner
from ftsafe.diagnose.detector.history import explicit_blocks
from ftsafe.diagnose.detector.origins import Origin, origin_of, places


class Handoff(NamedTuple):
    before: Channel
    ended: Channel
    stack: tuple[Place, ...]
    has_rivals: bool
    """Its pool could run another job at the same time."""


_handoffs: SideTable[Handoff] = SideTable(lambda: Handoff(Channel(), Channel(), (), False))
_deques = SideTable(Channel)
_lists: dict[int, Channel] = {}
_MOST_LISTS = 4096
_ended_threads = Channel()


def hand_off(frame: FrameType, *, has_rivals: bool = False) -> Handoff:
    actor = clocks.current()
    actor.release(before := Channel())
    return Handoff(before, Channel(), places(frame, actor.started_at), has_rivals)


def begin_job(handoff: Handoff) -> Actor:
    here = clocks.line()
    here.running = job = Actor(here.own.thread, handoff.stack, is_job=True)
    job.acquire(handoff.before)
    return job


def end_job() -> None:
    here = clocks.line()
    job, here.running = here.running, here.own
    if job is not here.own:
        job.retire(here.ended)


@at_start("threading", "Thread.start")
def _starting_a_thread(frame: FrameType) -> None:
    _handoffs.setdefault(frame.f_locals["self"], hand_off(frame))


@at_start("threading", "Thread._bootstrap_inner")
def _thread_begins(frame: FrameType) -> None:
    thread = frame.f_locals["self"]
    if (handoff := _handoffs.get(thread)) is not None and not clocks.line().is_watched:  # gevent's share a real one
        clocks.begin_line(own := Actor(thread.name, handoff.stack), handoff.ended)
        own.acquire(handoff.before)


@at_start("threading", "Thread._delete")
def _thread_ends(frame: FrameType) -> None:
    if (here := clocks.line()).ended is not _handoffs[frame.f_locals["self"]].ended:
        return
    end_job()
    here.own.acquire(here.ended)
    here.own.release(_ended_threads)
    here.own.retire(here.ended)
    clocks.end_line()


@at_return("threading", "Thread.join", "Thread.is_alive")
def _saw_a_thread_end(frame: FrameType, result: object) -> None:
    if not result and (handoff := _handoffs.get(frame.f_locals["self"])) is not None:
        handoff.ended.acquire()


@at_return("threading", "_shutdown", "active_count", "enumerate")
def _saw_which_threads_have_ended(frame: FrameType, result: object) -> None:
    if frame.f_back is None or origin_of(frame.f_back) == "user":  # the interpreter calls the first, before `atexit`
        _ended_threads.acquire()


@at_start("concurrent.futures.thread", "_WorkItem.__init__")
def _submitting(frame: FrameType) -> None:
    pool = frame.f_back.f_locals.get("self") if frame.f_back else None
    _handoffs.setdefault(frame.f_locals["self"], hand_off(frame, has_rivals=getattr(pool, "_max_workers", 1) > 1))


@at_start("concurrent.futures.thread", "_WorkItem.run")
def _job_begins(frame: FrameType) -> None:
    handoff = _handoffs[frame.f_locals["self"]]
    if handoff.has_rivals:
        begin_job(handoff).follow(clocks.line().own)  # the pool's initializer
    else:
        handoff.before.acquire()


@at_return("concurrent.futures.thread", "_WorkItem.run")
def _job_ends(frame: FrameType, result: object) -> None:
    end_job()


@at_return(Claim.__module__, "Claim.acquire")
def _entered_a_block(frame: FrameType, result: object) -> None:
    """The claims that the shims take pass no order on: to keep out of each other's way is not to take turns."""
    if (claim := frame.f_locals["self"]).is_explicit:
        explicit_blocks[claim.lock].acquire()


@at_start(Claim.__module__, "Claim.release")
def _leaving_a_block(frame: FrameType) -> None:
    if (claim := frame.f_locals["self"]).is_explicit:
        channel = explicit_blocks[claim.lock]
        channel.acquire()
        channel.release()


@planner
def _plan_deques(frame: FrameType, origin: Origin, plan: Plan) -> None:
    if origin == "user" and not {"append", "appendleft", "pop", "popleft"}.isdisjoint(frame.f_code.co_names):
        plan.calls.append(_using_a_deque)


def _using_a_deque(frame: FrameType, function: Any, owner: object) -> bool:
    """Its ends are atomic, so it serves as a queue. So does a list of spares, which are taken and then put back."""
    if type(function) is not MethodDescriptorType or function.__objclass__ not in (deque, list):
        return False
    takes = function.__name__.startswith("pop")
    if function.__objclass__ is deque:
        channel: Channel | None = _deques[owner]
    elif (channel := _lists.get(id(owner))) is None and takes:
        if len(_lists) > _MOST_LISTS:  # nothing tells of a list's end, so forget those that passed nothing on
            for key in [key for key, each in _lists.copy().items() if not each] or list(_lists)[: _MOST_LISTS // 2]:
                _lists.pop(key, None)
        channel = _lists.setdefault(id(owner), Channel())
    if channel is not None:
        channel.acquire() if takes else channel.release()
    return channel is not None


class _Callback:
    """Runs on a loop after all that the thread which sent it had done."""

    def __init__(self, function: Function) -> None:
        self.__wrapped__ = function
        self._before = Channel()
        self._before.release()

    def __call__(self, *args: Any) -> Any:
        clocks.line().running.acquire(self._before)
        return self.__wrapped__(*args)


def _sending_order(send: Function) -> Function:
    def send_in_order(loop: object, /, *args: Any, **kwargs: Any) -> Any:
        # anyio's worker would pass on what its earlier callers knew. `servers` tells the caller alone.
        is_anyios = args and getattr(args[0], "__qualname__", "") == "WorkerThread._report_result"
        if args and callable(args[0]) and not is_anyios and not kwargs.get("idempotent"):
            args = _Callback(args[0]), *args[1:]
        return send(loop, *args, **kwargs)

    return send_in_order


def _follow_loop(kind: str, method: str) -> Callable[[ModuleType, Patch], None]:
    return lambda module, patch: patch.wrap(getattr(module, kind), method, _sending_order)


ON_IMPORT = {
    "asyncio.base_events": _follow_loop("BaseEventLoop", "call_soon_threadsafe"),
    "uvloop": _follow_loop("Loop", "call_soon_threadsafe"),
    "trio._core._entry_queue": _follow_loop("EntryQueue", "run_sync_soon"),
}
