"""An `Autotuner` keeps the current call's arguments on itself, and two threads that miss its cache both tune.

The arguments become per thread. A call that finds its key cached takes no lock. One that misses starts again under
the tuner's lock, and so looks at the cache a second time before it tunes.
"""

from threading import local
from types import ModuleType
from typing import Any

from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._patching.side_table import SideTable
from ftsafe._sync.object_locks import locked


class _Call(local):
    is_unlocked = False


class _CacheMiss(Exception):
    pass


_calls = SideTable(_Call)


def apply(module: ModuleType, patch: Patch) -> None:
    expect(module.Autotuner, "run", "nargs", "cache", "prune_configs")
    patch.set(module.Autotuner, "nargs", property(_get_arguments, _set_arguments))
    patch.wrap(module.Autotuner, "run", _tuning_alone)
    patch.wrap(module.Autotuner, "prune_configs", _only_under_lock)


def _get_arguments(tuner: Any) -> Any:
    return getattr(_calls[tuner], "arguments", vars(tuner).get("nargs"))


def _set_arguments(tuner: Any, arguments: Any) -> None:
    _calls[tuner].arguments = vars(tuner)["nargs"] = arguments  # the second, for a call that outlives the shim


def _tuning_alone(stock: Function) -> Function:
    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = _calls[tuner]
        call.is_unlocked = True
        try:
            return stock(tuner, *args, **kwargs)
        except _CacheMiss:
            pass
        finally:
            call.is_unlocked = False
        with locked(tuner, what="autotuning"):
            return stock(tuner, *args, **kwargs)

    return run


def _only_under_lock(stock: Function) -> Function:
    """Pruning is the first thing that `run` does after a miss."""

    def prune_configs(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if _calls[tuner].is_unlocked:
            raise _CacheMiss
        return stock(tuner, *args, **kwargs)

    return prune_configs
