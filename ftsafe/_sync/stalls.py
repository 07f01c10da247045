"""Holders that wait for something which the wait-for graph cannot see, such as an Event or a queue.

That may be the waiter itself, in a program that is correct on the stock libraries. Time alone proves nothing: a holder
that computes, sleeps or waits for a device is left in peace however long it takes. It is a stall when the same holders
have been parked in a wait on another thread for the stall time. The waiter then goes on as it would on stock.
"""

from __future__ import annotations

import _thread
import os
import sys
from contextlib import suppress
from time import monotonic
from types import FrameType

from ftsafe._errors import DeadlockError, warn
from ftsafe._sync.waits import Wait, describe, graph, let_in, node_of, places

TYPE_CHECKING = False  # see ftsafe.auto
if TYPE_CHECKING:
    from ftsafe._sync.lock import Claim

_DEFAULTS = {"FTSAFE_ON_STALL": "warn", "FTSAFE_STALL_TIMEOUT": "10"}
_at_start = {name: os.environ.get(name) for name in _DEFAULTS}  # `clear_environment` hides them
_UNITS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_LOOKS_PER_STALL = 10
_RUNNING, _ASLEEP, _PARKED = range(3)
_WAITING_CALLS = {"acquire", "__enter__", "get", "join", "run_until_complete", "run_forever"}  # the last two: uvloop
_POLLED = {"done", "is_alive", "is_set", "empty", "qsize", "ready"}


def settings() -> tuple[str, float]:
    """Return FTSAFE_ON_STALL and FTSAFE_STALL_TIMEOUT. Raises ValueError for a value that means nothing."""
    action, time = ((os.environ.get(name) or _at_start[name] or "").strip() or _DEFAULTS[name] for name in _DEFAULTS)
    if action.lower() not in ("warn", "raise", "wait"):
        raise ValueError(f"FTSAFE_ON_STALL is warn, raise or wait, not {action!r}.")
    number = "inf" if time.lower() == "inf" else time.lower().rstrip("cdeimnostu")
    unit = time.lower()[len(number) :]
    with suppress(ValueError, KeyError):
        if (seconds := float(number) * _UNITS[unit if unit in _UNITS else unit.removesuffix("s")]) > 0:
            return action.lower(), seconds
    raise ValueError(f"FTSAFE_STALL_TIMEOUT is a positive number of seconds, such as 10 or 2.5s, not {time!r}.")


def _usable_settings() -> tuple[str, float]:
    try:
        return settings()
    except ValueError as error:  # not worth failing a request for
        warn(f"{error} The defaults apply.")
        return _DEFAULTS["FTSAFE_ON_STALL"], float(_DEFAULTS["FTSAFE_STALL_TIMEOUT"])


class Idleness:
    """What waiters have seen of one holder. They share it, since each look stops every thread for a moment."""

    def __init__(self) -> None:
        self.state = _RUNNING
        self.untimed: list[FrameType] = []
        self.stack: object = []
        """Taken before the report is due, since a holder that polls may be awake just then."""
        self.since, self.looked_at = monotonic(), float("-inf")
        self.has_stalled = self.was_reported = False


def has_stalled(holder: Claim | None) -> bool:
    return holder is not None and (idleness := holder.idleness) is not None and idleness.has_stalled


def interval(wait: Wait) -> float:
    """Return how long a waiter sleeps. A holder that has stalled once may be handing over work piece by piece."""
    seconds = _usable_settings()[1] / _LOOKS_PER_STALL
    return seconds / 50 if has_stalled(wait.blocker) else seconds


def check(wait: Wait) -> None:
    """Look at what a waiter waits for, and act if it has stalled."""
    claim = wait.claim
    only_queues = not any(claim.blockers())
    if not only_queues and (blocker := wait.blocker) is not None and blocker.wait is not None:
        return  # the head of the queue looks for all
    with graph:
        graph.may_have_cycle = True  # work may have reached a thread, or a generator left one
    (action, stall_time), holders = _usable_settings(), wait.in_the_way()
    if not holders or (not only_queues and any(each.never_stalls for each in holders)):
        return
    seen = [_look_at(holder, stall_time / _LOOKS_PER_STALL) for holder in holders]
    state, idle = min(each.state for each in seen), monotonic() - max(each.since for each in seen)
    if only_queues:
        if state != _RUNNING and idle >= stall_time / _LOOKS_PER_STALL:
            with graph:
                if not any(claim.blockers()):
                    let_in(claim, [])
        return
    is_stall = state == _PARKED and (idle >= stall_time or all(each.has_stalled for each in seen))
    if not is_stall and (state == _RUNNING or idle < 12 * stall_time):
        return
    goes_on = is_stall and action == "warn" and not any(each.is_explicit for each in (claim, *holders))
    raises = is_stall and action == "raise"
    if raises or not all(each.was_reported for each in seen):
        for each in seen:
            each.was_reported = True
        outcome = "gives up" if raises else "goes on" if goes_on else "keeps waiting"
        message = _message(wait, holders[0], seen[0].stack, idle, outcome)
        claim.lock.counters.add(stalls=is_stall)
        if raises:
            wait.fail(DeadlockError(message), "deadlock")
        warn(message, "stall")
    if goes_on:
        with graph:
            if set(claim.blockers()) <= set(holders):
                for each in seen:
                    each.has_stalled = True
                let_in(claim, holders)


def _message(wait: Wait, holder: Claim, stack: object, idle: float, outcome: str) -> str:
    problem = (
        f"{wait.claim.what} needs {wait.claim.lock.name}, but {holder.what} has stood idle in it for {idle:.0f} s, so "
        f"the first {outcome}. If the holder is waiting for this work, wrap the work in ftsafe.carry(). If it is "
        "only slow, raise FTSAFE_STALL_TIMEOUT."
    )
    waiter = describe("The waiter", wait.stack or places(wait.frame))
    return "\n".join([problem, waiter, describe("The holder", stack or stack_of(holder.thread))])


def stack_of(thread: int | None) -> object:
    """Return the stack of a thread, or nothing if it is running."""
    if thread is None or (thread != _thread.get_ident() and _is_on_a_processor(thread)):
        return []
    return places(sys._current_frames().get(thread))


def _look_at(holder: Claim, period: float) -> Idleness:
    if (idleness := holder.idleness) is None:
        idleness = holder.idleness = Idleness()
        holder.on_close(lambda: setattr(holder, "idleness", None))
    if (now := monotonic()) - idleness.looked_at >= period / 2 or idleness.has_stalled:
        untimed: list[FrameType] = []
        state = _state_of(node_of(holder), set(), untimed)
        # A wait with no time limit that has ended was progress. But a thread that polls is bound to be caught awake.
        is_awake_briefly = state == _RUNNING and idleness.state != _RUNNING and not idleness.untimed
        has_moved = state == _RUNNING or untimed != idleness.untimed or now - idleness.looked_at > 3 * period + 1
        if has_moved and not is_awake_briefly:
            idleness.since, idleness.stack = now, []
        elif not idleness.stack and now - idleness.since >= period * _LOOKS_PER_STALL / 2:
            idleness.stack = stack_of(holder.thread)
        idleness.state, idleness.untimed, idleness.looked_at = state, untimed, now
    return idleness


def _state_of(thread: int | None, seen: set[int], untimed: list[FrameType]) -> int:
    if thread is None or thread in seen:
        return _PARKED
    seen.add(thread)
    if (wait := graph.waits.get(thread)) is not None:
        return min((_state_of(awaited, seen, untimed) for awaited in wait.awaited()), default=_RUNNING)
    if _is_on_a_processor(thread):  # reading the frames of a running thread can crash a free-threaded interpreter
        return _RUNNING
    frame = sys._current_frames().get(thread)
    if frame is None or _is_an_idle_event_loop(frame):  # the thread has ended, or its tasks await something
        return _PARKED
    name, has_arguments = _call_in(frame)
    if name == "sleep":
        return _ASLEEP if _POLLED.isdisjoint(frame.f_code.co_names) else _PARKED
    if name not in _WAITING_CALLS or frame.f_globals.get("__name__", "").startswith(
        ("ftsafe._sync", "ftsafe._process")
    ):
        return _RUNNING
    untimed += [] if has_arguments else [frame]
    return _PARKED


def is_running(thread: int | None) -> bool:
    """Say whether a thread is computing, rather than waiting or asleep."""
    return thread not in graph.waits and _state_of(thread, set(), []) == _RUNNING


def is_blocked_on_a_mutex(thread: int | None) -> bool:
    """Say whether a thread is acquiring one of the program's own locks. Events and queues wait inside `threading`."""
    if thread is None or thread in graph.waits or _is_on_a_processor(thread):
        return False
    if (frame := sys._current_frames().get(thread)) is None:
        return False
    if (home := frame.f_globals.get("__name__", "")) == "threading":
        return frame.f_code.co_name == "__enter__"  # a Condition's
    return not home.startswith("ftsafe._") and _call_in(frame)[0] in ("acquire", "__enter__")


def _is_an_idle_event_loop(frame: FrameType) -> bool:
    names = frame.f_code.co_name, frame.f_back and frame.f_back.f_code.co_name
    return names == ("select", "_run_once") or names[0] == "get_events"  # asyncio's and trio's


def _is_on_a_processor(thread: int) -> bool:
    import threading

    for each in threading.enumerate():
        if each.ident == thread:
            with suppress(OSError), open(f"/proc/self/task/{each.native_id}/stat", "rb") as status:
                return status.read().rpartition(b") ")[2][:1] != b"S"
    return False


def _call_in(frame: FrameType) -> tuple[str, bool]:
    """Return the name of the function in C that a thread's top frame is in, and whether it has arguments."""
    import dis

    code, offset = frame.f_code, frame.f_lasti
    *earlier, step = [step for step in dis.get_instructions(code) if step.offset <= offset]
    if step.opname == "BEFORE_WITH" or any(before.opname == "LOAD_SPECIAL" for before in earlier[-1:]):
        return "__enter__", False
    if "CALL" not in step.opname or not (call := step.positions):
        return "", False
    # The name is the last one loaded that starts where the call does.
    loads = [each for each in earlier if each.opname.startswith("LOAD_") and each.positions and each.argrepr]
    names = [each.argval for each in loads if each.positions and each.positions[::2] == call[::2]]
    return str(names[-1]) if names else "", bool(step.arg)
