"""Holders that wait for something which the wait-for graph cannot see, such as an Event, a pipe or a polled flag.

That may be the waiter itself, or only a slow socket, and the two look the same. So the waiter is never let in. It says
so after the stall time, and gives up after six times that. Only an idle holder counts: one that computes or waits for a
device is left in peace however long it takes.
"""

from __future__ import annotations

import os
from time import monotonic

from ftsafe._errors import DeadlockError, warn
from ftsafe._process.interrupts import pass_on_interruption, suppress
from ftsafe._process.threads import busy_share, cpu_seconds, is_runnable
from ftsafe._sync.claims import Claim, Wait
from ftsafe._sync.stacks import Places, describe, places, stack_of
from ftsafe._sync.waits import awaited_by, graph, let_in, node_of

_DEFAULTS = {"FTSAFE_ON_STALL": "", "FTSAFE_STALL_TIMEOUT": "10"}
_at_start = {name: os.environ.get(name) for name in _DEFAULTS}  # `clear_environment` hides them
_UNITS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_LOOKS_PER_STALL = 10
_STALLS_TO_GIVE_UP = 6


def settings() -> tuple[str, float]:
    """Return FTSAFE_ON_STALL, or "", and FTSAFE_STALL_TIMEOUT. Raises ValueError for a value that means nothing."""
    action, time = ((os.environ.get(name) or _at_start[name] or "").strip() or _DEFAULTS[name] for name in _DEFAULTS)
    if action.lower() not in ("", "warn", "raise", "wait"):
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
        pass_on_interruption(error)
        warn(f"{error} The defaults apply.")
        return _DEFAULTS["FTSAFE_ON_STALL"], float(_DEFAULTS["FTSAFE_STALL_TIMEOUT"])


def stall_time() -> float:
    return _usable_settings()[1]


class _Idleness:
    """What waiters have seen of one holder. They share it, so that a thousand of them cost what one does."""

    def __init__(self) -> None:
        self.since, self.looked_at = monotonic(), float("-inf")
        self.clocks: dict[int, float] = {}
        self.runnable = 0
        """How many looks in a row found it on a core, or in line for one."""
        self.stack: Places = []
        self.has_stalled = self.was_reported = False


def has_stalled(holder: Claim | None) -> bool:
    return holder is not None and (idleness := holder.idleness) is not None and bool(idleness.has_stalled)


def interval(wait: Wait) -> float:
    """Return how long a waiter sleeps. A holder that has been passed once may be handing over work piece by piece."""
    seconds = stall_time() / _LOOKS_PER_STALL
    return seconds / 50 if has_stalled(wait.blocker) else seconds


def check(wait: Wait) -> None:
    """Look at what a waiter waits for, and act if it has stalled."""
    claim = wait.claim
    only_queues = not any(claim.blockers())
    if not only_queues and (blocker := wait.blocker) is not None and blocker.wait is not None:
        return  # the head of the queue looks for all
    with graph:
        graph.may_have_cycle = True  # work may have reached a thread, or a generator left one
    (action, limit), holders = _usable_settings(), wait.in_the_way()
    if not holders or (not only_queues and any(each.never_stalls for each in holders)):
        return
    period = limit / _LOOKS_PER_STALL
    seen = [_look_at(holder, period) for holder in holders]
    idle = min(each.looked_at - each.since for each in seen)
    if only_queues:  # to pass other waiters costs only fairness
        if idle >= period / 2:
            with graph:
                if not any(claim.blockers()):
                    let_in(claim, [])
        return
    if idle < limit and not all(each.has_stalled for each in seen):
        return
    if shrunk := [each for each in (claim, *holders) if each.shrink()]:
        with graph:
            graph.departures += shrunk
            claim.lock.examine(claim)
        return
    goes_on = action == "warn" and not any(each.is_explicit for each in (claim, *holders))
    gives_up = action == "raise" or (not action and claim.timeout == 0 and idle >= _STALLS_TO_GIVE_UP * limit)
    gives_up &= not any(map(_may_be_slow, holders))
    is_news = not all(each.was_reported for each in seen)
    if gives_up or is_news:
        for each in seen:
            each.was_reported = True
        outcome = "gives up" if gives_up else "goes on" if goes_on else "keeps waiting"
        message = _message(wait, holders[0], seen[0].stack, idle, outcome)
        claim.lock.counters.add(stalls=is_news)
        if gives_up:
            wait.fail(DeadlockError(message), "deadlock")
        warn(message, "stall")
    if goes_on:
        with graph:
            if set(claim.blockers()) <= set(holders):
                for each in seen:
                    each.has_stalled = True
                let_in(claim, holders)


def _message(wait: Wait, holder: Claim, stack: Places, idle: float, outcome: str) -> str:
    sentences = [
        f"{wait.claim.what} needs {wait.claim.lock.name}, but {holder.what} has stood idle in it for {idle:.0f} s, so "
        f"the first {outcome}.",
        holder.advice or wait.claim.advice,
        "If the holder is waiting for this work, wrap the work in ftsafe.carry(). If it is only slow, raise "
        "FTSAFE_STALL_TIMEOUT.",
    ]
    waiter = describe("The waiter", wait.stack or places(wait.frame))
    return "\n".join(
        [" ".join(filter(None, sentences)), waiter, describe("The holder", stack or stack_of(holder.thread))]
    )


def _look_at(holder: Claim, period: float) -> _Idleness:
    idleness: _Idleness | None = holder.idleness
    if idleness is None:
        idleness = holder.idleness = _Idleness()
    now = monotonic()
    if (elapsed := now - idleness.looked_at) < period / 2:
        return idleness
    threads, before = _working_for(holder), idleness.clocks
    clocks = {thread: cpu_seconds(thread) for thread in threads}
    # A thread that polls is caught awake now and then. One that is kept from a core is always in line for it.
    idleness.runnable = idleness.runnable + 1 if any(map(is_runnable, threads)) else 0
    # On a busy machine a poller is often in line too, so it takes more to clear one that has stalled before.
    is_starved = idleness.runnable >= (_LOOKS_PER_STALL - 2 if idleness.was_reported else 3)
    used = sum(seconds - before.get(thread, 0) for thread, seconds in clocks.items())
    is_first = elapsed > 3 * period + 1
    if is_first or clocks.keys() != before.keys() or used > busy_share() * elapsed or is_starved:
        idleness.since, idleness.stack = now, []
    elif now - idleness.since >= period * _LOOKS_PER_STALL / 2:
        # Taken before the report is due, since a holder that polls may be awake just then.
        stacks = [stack_of(thread) for thread in threads]
        idleness.stack = stack_of(holder.thread) or idleness.stack
        # CUDA spins while it waits, which the clock shows. Other devices, and CUDA if told to, sleep instead.
        if any(function == "synchronize" for stack in stacks for _, _, function, _ in stack):
            idleness.since = now
    idleness.clocks, idleness.looked_at = clocks, now
    return idleness


def _working_for(holder: Claim) -> list[int]:
    """Return the threads that a holder's progress depends on: its own, or those that it is known to wait for."""
    return [thread for thread in _behind(holder) if thread is not None and thread not in graph.waits]


def _behind(holder: Claim) -> list[int | None]:
    threads = [node_of(holder)]
    for thread in threads:
        if thread is not None and (wait := graph.waits.get(thread)) is not None:
            threads += set(awaited_by(wait)).difference(threads)
    return threads


def _may_be_slow(holder: Claim) -> bool:
    """Say whether a holder is downloading, or waits for one that is."""
    threads = _behind(holder)
    return any(claim.thread in threads for claim in list(downloads))


downloads: dict[Claim, bool] = {}
"""The open claims that cover a download. A wait behind their threads is reported, but never ends in an error."""
