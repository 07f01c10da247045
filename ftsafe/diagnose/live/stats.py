"""The lock manager's own tables, as plain data."""

import threading
from time import monotonic
from typing import Any

from ftsafe._models.history import turns_taken
from ftsafe._process import counters
from ftsafe._process.fork import ForkAware
from ftsafe._sync.lock import Claim, Lock


def stats() -> dict[str, Any]:
    """Return what ftsafe has made wait in this process, as data that `json.dumps` takes.

    `locks` has, by name, `entries`, `seconds_held`, `waits`, `seconds_waited`, `stalls`, `timeouts`, `deadlocks`, and
    the present `holders` and `waiters`. `models` has the `turns` of each living `model`: a `count` and `reasons` for
    each `call` that took any.
    """
    locks: dict[str, dict[str, Any]] = {}
    living, now = living_locks(), monotonic()  # first, so that each has its counters below
    for name, figures in sorted(counters.by_name.copy().items()):
        locks[name] = {**figures.add_up(), "holders": [], "waiters": []}
    for lock in living:
        waits = [(claim, wait.began) for claim in lock.queue.copy() if (wait := claim.wait)]
        for role, claims in (("holders", lock.holders.copy().items()), ("waiters", waits)):
            locks[lock.name][role] += [_describe(claim, max(now - (since or now), 0)) for claim, since in claims]
    return {"locks": locks, "models": turns_taken()}


def living_locks() -> list[Lock]:
    return [owner for each in ForkAware.living.copy().values() if isinstance(owner := each(), Lock)]


def thread_name(thread: int | None) -> str | None:
    """None stands for a generator that is suspended."""
    return next((each.name for each in threading.enumerate() if each.ident == thread), thread and str(thread)) or None


def _describe(claim: Claim, seconds: float) -> dict[str, Any]:
    return {"what": claim.what, "thread": thread_name(claim.thread), "seconds": seconds}
