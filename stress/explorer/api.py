"""`explore`: search for a failing interleaving, shrink it, or replay one."""

import math
import sys
import threading
import time
from collections.abc import Iterator
from itertools import combinations, islice

from ftsafe._process.fork import after_fork
from ftsafe.stress.explorer import search, tokens
from ftsafe.stress.explorer.execution import here
from ftsafe.stress.explorer.findings import BLIND_SPOT, Exploration, failure_of
from ftsafe.stress.explorer.program import Function, Program
from ftsafe.stress.explorer.schedule import Record, Schedule
from ftsafe.stress.explorer.tokens import Token, TokenError
from ftsafe.stress.explorer.tracer import Tracer, tracing

DEFAULT_SECONDS = 5.0
_SHRINKING_STEPS = 50_000
"""The search for a shorter failure elsewhere stops after about this many steps."""
_REPLAY_ATTEMPTS = 3

_one_at_a_time = threading.RLock()
_is_exploring = False


def explore(
    *threads: Function,
    setup: Function | None = None,
    check: Function | None = None,
    replay: str | None = None,
    seconds: float | None = None,
    schedules: int | None = None,
    seed: int = 0,
    timeout: float = 10,
) -> Exploration:
    """Run `threads` under many interleavings, one thread at a time, until one fails or the budget is spent.

    Each run calls `setup()`, the threads and `check()`; those with a required parameter get what `setup` returned. It
    fails on an exception, a false check other than None, a deadlock, or after `timeout` seconds. The budget is five
    `seconds` by default; with only `schedules`, the result does not depend on the machine. `replay` runs a failure's
    token alone, in any process.
    """
    global _is_exploring
    if sys.version_info < (3, 12):
        raise RuntimeError("explore() needs Python 3.12 or later, for sys.monitoring")
    for name, value in {"seconds": seconds, "schedules": schedules, "timeout": timeout}.items():
        if (value is not None or name == "timeout") and not (isinstance(value, int | float) and value > 0):
            raise ValueError(f"{name} must be a positive number, not {value!r}")
    token = None if replay is None else tokens.decode(replay)
    program = Program(threads, setup, check, timeout)
    if here.actor is not None:
        raise RuntimeError("explore() cannot be called from a thread that is being explored")

    with _one_at_a_time:  # monitoring is process-wide, and so is the state that most races are about
        if _is_exploring:
            raise RuntimeError("explore() cannot be called from the setup or check of another exploration")
        _is_exploring, started = True, time.monotonic()
        try:
            with tracing() as tracer:
                explorer = _Explorer(program, tracer)
                if token is not None:
                    record = explorer.replay(token)
                else:
                    seconds = seconds or (math.inf if schedules else DEFAULT_SECONDS)
                    record = explorer.hunt(seconds, schedules or math.inf, seed)
        finally:
            _is_exploring = False
    failure = None
    if record is not None:
        failure = failure_of(record, tokens.encode(Token(0, program.fingerprint, record.followed)), explorer.notes)
    coverage = f"{explorer.coverage} {BLIND_SPOT}"
    return Exploration(failure, program.runs, explorer.is_exhaustive, coverage, round(time.monotonic() - started, 3))


class _Explorer:
    def __init__(self, program: Program, tracer: Tracer) -> None:
        self.is_exhaustive = False
        self.coverage = ""
        self.notes: list[str] = []
        self._program = program
        self._tracer = tracer

    def replay(self, token: Token) -> Record | None:
        self.coverage = "Not exhaustive: one schedule was replayed."
        if token.program != self._program.fingerprint or token.schedule.first >= len(self._program.names):
            raise TokenError(f"the token is stale: it was made for other threads than {', '.join(self._program.names)}")
        # It was recorded with warm caches. A first run here may take another path while it fills them.
        for _ in range(_REPLAY_ATTEMPTS):
            record = self._run(token.schedule)
            if record.error is not None and (record.is_faithful or record.stacks):
                return record
        if not record.is_faithful:
            missed = next(switch for switch in token.schedule.switches if switch not in record.applied)
            raise TokenError(
                f"the token is stale: thread {missed.thread + 1} never came to the point where it was to give way to "
                f"thread {missed.to + 1}. The code or its libraries have changed; explore again without the token"
            )
        return None

    def hunt(self, seconds: float, most_runs: float, seed: int) -> Record | None:
        program = self._program
        serial: list[Record] = []
        for first in (*range(len(program.names)), 0):
            # Once more only if the first run filled caches or did lazy imports, which no later run will repeat.
            if len(serial) == len(program.names) and len(serial[0].trace) == len(serial[1].trace):
                break
            serial.append(self._run(Schedule(first)))
            if serial[-1].error is not None:
                self.coverage = "Not exhaustive: it failed before any switch was forced."
                if len(serial) > 1:
                    self.notes.append("The first run passed. If order is not the cause, `setup` must reset more.")
                return serial[-1]
        if len(serial) > len(program.names):
            serial[0] = serial.pop()

        deadline = time.monotonic() + seconds  # from here, or a first import could use up the budget
        systematic = search.Systematic(serial[:1] if program.is_symmetric else serial)
        for record in self._runs(systematic, serial, seed):
            if record.error is not None:
                self.coverage = f"Not exhaustive: the search stopped at the first failure, in run {program.runs}."
                return self._shrink(record, systematic)
            if program.runs >= most_runs or time.monotonic() >= deadline:
                break
        doubts = sorted(program.doubts | systematic.doubts)
        if systematic.next() is None and not doubts:
            self.is_exhaustive = True
            self.coverage = f"Exhaustive: every interleaving was tried, in {program.runs} runs."
        elif doubts:
            self.coverage = f"Not exhaustive after {program.runs} runs: {'; '.join(doubts)}."
        else:
            depth = systematic.complete_up_to
            covered = f", which cover every schedule with up to {depth} forced switch{'es' * (depth > 1)}" * bool(depth)
            self.coverage = f"Not exhaustive: the budget ended after {program.runs} runs{covered}."
        return None

    def _runs(self, systematic: search.Systematic, serial: list[Record], seed: int) -> Iterator[Record]:
        head_start, guesses = search.head_start(serial, self._program.is_symmetric), search.guesses(serial, seed)
        tried: set[Schedule] = set()
        for count, record in enumerate(self._systematic_runs(systematic), 1):
            yield record
            tried.add(record.schedule)
            if count >= head_start and (guess := next((g for g in islice(guesses, 4) if g not in tried), None)):
                tried.add(guess)
                yield self._run(guess)

    def _systematic_runs(self, systematic: search.Systematic, fewer_than: float = math.inf) -> Iterator[Record]:
        while (branch := systematic.next()) is not None and len(branch.schedule.switches) < fewer_than:
            record = self._run(branch.schedule)
            systematic.learn(branch, record)
            yield record

    def _shrink(self, record: Record, systematic: search.Systematic) -> Record:
        if record.kind == "hang" or len(record.applied) <= systematic.complete_up_to + 1:
            return record  # every shorter schedule has passed, or each further run would wait as long again
        shorter = self._shortest(record, systematic)
        if shorter is not record and self._run(Schedule(shorter.schedule.first)).error is not None:
            self.notes.append("After this failure even a serial run fails, so it was not shrunk. Undo it in `setup`.")
            return record
        return shorter

    def _shortest(self, record: Record, systematic: search.Systematic) -> Record:
        def fails_alike(other: Record) -> bool:
            return (other.kind, type(other.error)) == (record.kind, type(record.error))

        while len(record.applied) > systematic.complete_up_to + 1:
            shorter = (self._run(schedule) for schedule in _shortened(record.followed, len(self._program.names)))
            if (better := next(filter(fails_alike, shorter), None)) is None:
                break
            record = better
        affordable = _SHRINKING_STEPS // (len(record.trace) + 100)
        others = islice(self._systematic_runs(systematic, fewer_than=len(record.applied)), affordable)
        return next(filter(fails_alike, others), record)

    def _run(self, schedule: Schedule) -> Record:
        return self._program.run(schedule, self._tracer)


def _shortened(schedule: Schedule, given_threads: int) -> Iterator[Schedule]:
    """Yield the schedule without some of its switches, shortest first."""
    for size in range(1, len(schedule.switches)):
        for kept in combinations(schedule.switches, size):
            yield Schedule(kept[0].thread if kept[0].thread < given_threads else schedule.first, kept)


@after_fork
def _renew_lock() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.RLock()
