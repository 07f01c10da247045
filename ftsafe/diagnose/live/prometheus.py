"""`ftsafe.stats()` for prometheus-client, which is imported only when a collector is made."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ftsafe.diagnose.live.stats import stats

_COUNTERS = {
    "entries": ("entries", "Entries into the lock that have ended."),
    "seconds_held": ("held_seconds", "Time that those entries lasted."),
    "waits": ("waits", "Waits for the lock that have ended."),
    "seconds_waited": ("waited_seconds", "Time that those waits lasted."),
    "stalls": ("stalls", "Times that the holders stood idle for the stall time."),
    "timeouts": ("timeouts", "Waits that ended in TimeoutError."),
    "deadlocks": ("deadlocks", "Waits that ended in DeadlockError."),
}
_GAUGES = {"holders": "Requests that hold the lock.", "waiters": "Requests that wait for the lock."}


class PrometheusCollector:
    """For prometheus-client: `ftsafe_lock_*` by `lock`, and `ftsafe_model_turns_total` by `model` and `call`."""

    def __init__(self) -> None:
        try:
            from prometheus_client import core
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("ftsafe.PrometheusCollector needs `pip install prometheus-client`.") from error
        self._core = core

    def collect(self) -> Iterator[Any]:
        """Yield the metrics."""
        now = stats()
        for figure, (name, meaning) in _COUNTERS.items():
            metric = self._core.CounterMetricFamily(f"ftsafe_lock_{name}", meaning, labels=["lock"])
            for lock, figures in now["locks"].items():
                metric.add_metric([lock], figures[figure])
            yield metric
        for role, meaning in _GAUGES.items():
            metric = self._core.GaugeMetricFamily(f"ftsafe_lock_{role}", meaning, labels=["lock"])
            for lock, figures in now["locks"].items():
                metric.add_metric([lock], len(figures[role]))
            yield metric

        turns = Counter[tuple[str, str]]()
        for model in now["models"]:
            for each in model["turns"]:
                turns[model["model"], each["call"]] += each["count"]
        metric = self._core.CounterMetricFamily("ftsafe_model_turns", "Calls that ran alone.", labels=["model", "call"])
        for labels, number in turns.items():
            metric.add_metric(labels, number)
        yield metric
