"""The threads, setup and check that `explore` was given, and running them once."""

import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ftsafe.stress.explorer.execution import Execution
from ftsafe.stress.explorer.places import folders_of
from ftsafe.stress.explorer.schedule import Record, Schedule
from ftsafe.stress.explorer.sleepers import Sleepers
from ftsafe.stress.explorer.tokens import fingerprint
from ftsafe.stress.explorer.tracer import Tracer
from ftsafe.stress.watch import Snapshot

Function = Callable[..., Any]


class Program:
    def __init__(
        self, threads: Sequence[Function], setup: Function | None, check: Function | None, timeout: float
    ) -> None:
        if len(threads) == 1 and isinstance(threads[0], list | tuple):
            raise TypeError("explore() takes each thread as an argument of its own: write explore(*threads)")
        if setup is not None and _takes_state("setup", setup, has_setup=True):
            raise TypeError("setup must take no argument")
        has_setup = setup is not None
        self._threads = [(job, _takes_state(f"thread {n}", job, has_setup)) for n, job in enumerate(threads, 1)]
        if len(threads) < 2:
            raise ValueError(f"explore() needs two or more threads, and got {len(threads)}")
        self._setup = setup
        self._check = None if check is None else (check, _takes_state("check", check, has_setup))
        self._timeout = timeout
        self._sleepers = Sleepers()
        self.names = [_name(job) for job in threads]
        self.fingerprint = fingerprint(" ".join(self.names))
        self.is_symmetric = all(job is threads[0] for job in threads)
        self.runs = 0
        self.doubts = set() if self._sleepers.is_exact else {"without /proc, blocked threads are told by timing"}

    def run(self, schedule: Schedule, tracer: Tracer) -> Record:
        self.runs += 1
        older = set(threading.enumerate())
        state = None if self._setup is None else self._setup()
        workers = [thread for thread in threading.enumerate() if thread not in older]
        before, modules = Snapshot(), len(sys.modules)
        jobs = [partial(job, state) if takes_state else job for job, takes_state in self._threads]
        tracer.execution = Execution(schedule, self._sleepers, self._timeout)
        try:
            record = tracer.execution.run(jobs, self.names, workers)
        finally:
            tracer.execution = None
        self.doubts |= record.doubts
        # Other threads, such as a test runner's, matter only if they run code from where the explored threads do.
        if record.outside_places and folders_of(record.outside_places.copy()) & folders_of(record.trace):
            self.doubts.add("a thread that was started before `setup` ran freely")
        if record.error is None and (error := self._checked(state)) is not None:
            record.error, record.kind = error, "check"
        # What a race leaves behind would change every later run. What a first use or an import sets up must stay.
        if (record.error is not None or record.applied) and not record.stacks:
            for change in before.changes():
                if modules == len(sys.modules) or not change.is_attribute:
                    change.undo()
        return record

    def _checked(self, state: object) -> BaseException | None:
        if self._check is None:
            return None
        check, takes_state = self._check
        try:
            verdict = check(state) if takes_state else check()
            return None if verdict is None or verdict else AssertionError(f"check returned {verdict!r}")
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # pytest.fail does not raise an Exception
            return error


def _takes_state(role: str, function: object, has_setup: bool) -> bool:
    if not callable(function):
        raise TypeError(f"{role} must be callable, not {function!r}")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"{role} is a coroutine or generator function, so calling it would run nothing")
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(required) > has_setup or any(p.kind is p.KEYWORD_ONLY for p in required):
        names = ", ".join(p.name for p in required)
        raise TypeError(f"{role} needs arguments ({names}), but can only be given what setup returns")
    return bool(required)


def _name(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
