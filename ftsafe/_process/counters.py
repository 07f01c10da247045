"""What each lock has been through, for `ftsafe.stats()`. Locks that share a name are counted together."""

from __future__ import annotations

from ftsafe._process.fork import ForkAware, LeafLock

FIGURES = ("entries", "waits", "seconds_waited", "seconds_held", "stalls", "timeouts", "deadlocks")
BATCH = 512
"""How many hold times are collected before they are added up, so that leaving a lock seldom takes a mutex."""
_lock = LeafLock()
by_name: dict[str, Counters] = {}


class Counters(ForkAware):
    def __init__(self) -> None:
        self.after_fork()
        super().__init__()

    def after_fork(self) -> None:
        self.hold_times: list[float] = []
        self._totals: dict[str, float] = dict.fromkeys(FIGURES, 0)

    def add(self, **amounts: float) -> None:
        with _lock:
            for figure, amount in amounts.items():
                self._totals[figure] += amount

    def add_up(self) -> dict[str, float]:
        """Return the totals. Other threads may be appending to `hold_times`."""
        with _lock:
            batch = self.hold_times[:]
            del self.hold_times[: len(batch)]
            self.add(entries=len(batch), seconds_held=sum(batch))
            return self._totals.copy()


def counters_of(name: str) -> Counters:
    return by_name.get(name) or by_name.setdefault(name, Counters())
