"""Turning the detector on and off. One session runs at a time in a process."""

import atexit
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from ftsafe._patching.import_hook import ImportHook
from ftsafe._patching.patch import Patch
from ftsafe._process.interrupts import pass_on_interruption, suppress
from ftsafe.diagnose.detector import (
    clocks,
    events,
    generators,
    handoffs,
    history,
    hooks,
    instructions,
    objects,
    primitives,
    servers,
)
from ftsafe.diagnose.detector.report import Race, check_python, race_of

__all__ = ["generators", "hooks", "instructions", "report_to", "watching"]  # those three plan by being imported
_for_ever = ExitStack()


@contextmanager
def watching(
    on_race: Callable[[Race], object],
    on_problem: Callable[[str], object],
    on_progress: Callable[[str, Any], object] = lambda what, value: None,
) -> Iterator[None]:
    """These are called on the program's threads. Locks and threads that are older than the block are not followed."""
    check_python()
    if history.on_conflict:
        raise RuntimeError("the race detector is on already")
    told: set[object] = set()

    def tell_race(conflict: history.Conflict) -> None:
        if (key := conflict.write.stack[:1] or conflict.change.state) not in told:
            told.add(key)
            on_race(race_of(conflict))

    def tell_problem(error: Exception) -> None:
        place = traceback.extract_tb(error.__traceback__)[-1]
        if (key := (place.filename, place.lineno)) not in told:
            told.add(key)
            on_problem(f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})")

    patch = Patch()
    followers = {**handoffs.ON_IMPORT, **servers.ON_IMPORT, **objects.ON_IMPORT, "torch": _keep_from_the_compiler}

    def follow(name: str, module: ModuleType) -> None:
        try:
            followers[name](module, patch)
        except Exception as error:
            pass_on_interruption(error)
            tell_problem(error)

    with ExitStack() as undo:
        for listeners, listener in (
            (history.on_conflict, tell_race),
            (events.on_error, tell_problem),
            (history.on_progress, on_progress),
        ):
            listeners.append(listener)  # type: ignore[arg-type]
            undo.callback(listeners.clear)
        undo.callback(patch.undo)
        history.forget()
        clocks.begin_line(clocks.Actor(threading.current_thread().name), clocks.Channel())
        clocks.Channel.is_on = True
        undo.callback(setattr, clocks.Channel, "is_on", False)
        primitives.put_in_place(patch)
        (hook := ImportHook(followers, follow)).attach()
        undo.callback(hook.detach)
        for name in filter(sys.modules.get, followers):
            follow(name, sys.modules[name])
        undo.callback(events.monitor.close)
        if not events.start():
            raise RuntimeError("the race detector needs a sys.monitoring tool id, and other tools hold them all")
        yield


def _keep_from_the_compiler(torch: ModuleType, patch: Patch) -> None:
    from ftsafe._torch.eager import never_compiled

    for function in (*events.CALLBACKS.values(), *primitives.ENTRIES):
        never_compiled(function)


def report_to(path: str) -> None:
    """Watch until the process ends, and add a line of JSON to the file for each finding: it may end in any way."""

    def tell(**finding: object) -> None:
        # Once the command has ended, the file is gone. One write, so that processes' lines do not mix.
        with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
            file.write(json.dumps(finding).encode() + b"\n")

    try:
        _for_ever.enter_context(
            watching(
                lambda race: tell(race=race), lambda problem: tell(problem=problem), lambda *step: tell(progress=step)
            )
        )
    except RuntimeError as error:
        pass_on_interruption(error)
        tell(problem=str(error))
    else:
        tell(started=True)
        atexit.register(_for_ever.close)  # after the program's own, and before this package's globals go
