"""What `explore` returns, as objects, as text and as plain data."""

import linecache
import os
import textwrap
import traceback
from dataclasses import asdict, dataclass, field
from typing import Any

from ftsafe.stress.explorer.places import WRITES_GLOBAL, Place, is_own
from ftsafe.stress.explorer.schedule import Record, Turn

BLIND_SPOT = "Code in C runs as one step: races inside it are not seen."
_HEAD, _WRITES, _TAIL = 3, 6, 8
"""How many lines of a long turn are shown: from its start, that seem to write shared state, and from its end."""
_MOST_TURNS = 60


@dataclass(frozen=True)
class Line:
    file: str
    line: int
    function: str
    source: str
    hidden_before: int = 0
    """How many steps are left out before this one."""

    @property
    def where(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


@dataclass(frozen=True)
class Stretch:
    """What one thread ran before the next took over."""

    thread: int
    """An index into `Failure.threads`."""
    lines: list[Line]
    ending: str
    stack: list[Line]
    """Where it was preempted, outermost frame first."""


@dataclass(frozen=True)
class Failure:
    """A failed run: its `kind` (exception, check, deadlock or hang), `error`, `token`, `interleaving` and `stacks`."""

    error: BaseException
    kind: str
    token: str
    switches: int
    threads: list[str] = field(repr=False)
    interleaving: list[Stretch] = field(repr=False)
    stacks: dict[str, str] = field(repr=False)
    """Where the error was raised, and where each thread that never ended stands."""
    notes: list[str] = field(repr=False)

    @property
    def headline(self) -> str:
        return f"{type(self.error).__name__}: {self.error}".removesuffix(": ")

    def as_data(self) -> dict[str, Any]:
        return {
            "error": self.headline,
            **{name: getattr(self, name) for name in ("kind", "token", "switches", "threads", "stacks", "notes")},
            "interleaving": [asdict(stretch) for stretch in self.interleaving],
        }

    def __str__(self) -> str:
        return f"{describe(self.as_data())}\nReplay with explore(..., replay={self.token!r})"


@dataclass(frozen=True)
class Exploration:
    """What `explore` returns: the `failure` or None, whether it was `exhaustive`, and its `coverage` as text."""

    failure: Failure | None
    schedules: int
    """How many runs were made."""
    exhaustive: bool
    """Every interleaving of the threads' Python lines was tried."""
    coverage: str
    """What was and was not tried, in words."""
    seconds: float

    def as_data(self) -> dict[str, Any]:
        return {**vars(self), "failure": self.failure and self.failure.as_data()}

    def __str__(self) -> str:
        return f"{self.failure or 'No failure.'}\n{self.coverage}"


def describe(failure: dict[str, Any]) -> str:
    """Return `Failure.as_data()` as text."""
    count = failure["switches"]
    text = [failure["error"], f"after {count} forced switch{'es' * (count != 1)}:"]
    for stretch in failure["interleaving"]:
        text.append(f"  {failure['threads'][stretch['thread']]}")
        lines = [Line(**fields) for fields in stretch["lines"]]
        width = max((len(line.where) for line in lines), default=0)
        for line in lines:
            text += [f"    ... {line.hidden_before} steps"] * bool(line.hidden_before)
            text.append(f"    {line.where:{width}}  {line.source or line.function}")
        text.append(f"    -- {stretch['ending']}")
        if len(stretch["stack"]) > 1:
            text.append(f"       in {call_chain(stretch['stack'])}")
    for owner, stack in failure["stacks"].items():
        text += [owner, textwrap.indent(stack, "  ")]
    return "\n".join([*text, *failure["notes"]])


def call_chain(stack: list[dict[str, Any]]) -> str:
    names = [frame["function"].rpartition("<locals>.")[2] for frame in stack]
    return " > ".join(names if len(names) <= 9 else [*names[:5], "...", *names[-3:]])


def failure_of(record: Record, token: str, notes: list[str]) -> Failure:
    assert record.error is not None
    stacks = {}
    if frames := [f for f in traceback.extract_tb(record.error.__traceback__) if not is_own(f.filename)]:
        stacks["Raised in " + ("check" if record.culprit is None else record.names[record.culprit])] = _format(frames)
    for thread, stack in record.stacks.items():
        stacks[f"Stack of {record.names[thread]}"] = _format(stack) or "running in C"
    turns = [turn for turn in record.turns if turn.end > turn.start or turn.ending != "blocked"]
    if len(turns) > _MOST_TURNS:
        notes = [*notes, f"{len(turns) - _MOST_TURNS} turns in the middle are not shown."]
        turns = turns[: _MOST_TURNS // 2] + turns[-_MOST_TURNS // 2 :]
    stretches = [_stretch(record, turn) for turn in turns]
    return Failure(record.error, record.kind, token, len(record.applied), record.names, stretches, stacks, notes)


def _stretch(record: Record, turn: Turn) -> Stretch:
    steps = range(turn.start, turn.end)
    shown = list(steps[: _HEAD + _WRITES + _TAIL + 1])
    if len(shown) < len(steps):
        middle = steps[_HEAD:-_TAIL]
        unfinished = {frame.name for frame in turn.stack}
        first_writes = (i for i in middle if record.trace[i].heat and record.visits[i] == 1)
        writes = [
            i for i in first_writes if record.trace[i].heat == WRITES_GLOBAL or record.trace[i].function in unfinished
        ]
        shown = [*steps[:_HEAD], *writes[-_WRITES:], *steps[-_TAIL:]]
    lines = [
        _line(record.trace[index], index - previous - 1)
        for previous, index in zip([turn.start - 1, *shown], shown, strict=False)
        if index == turn.start or not record.trace[index].is_store
    ]
    ending: str = turn.ending
    if turn.waiting_at is not None:
        line = _line(turn.waiting_at)
        ending += f" {'between the read and the write of' if turn.waiting_at.is_store else 'before'} {line.where}"
        ending += f": {line.source}" * bool(line.source)
    elif ending == "ended" and turn.thread == record.culprit:
        ending = f"raised {type(record.error).__name__}"
    stack = [Line(frame.filename, frame.lineno or 0, frame.name, frame.line or "") for frame in turn.stack]
    return Stretch(turn.thread, lines, ending, stack)


def _line(place: Place, hidden_before: int = 0) -> Line:
    file = place.file
    if file.startswith("<frozen "):
        file = os.path.join(os.path.dirname(os.__file__), *file[8:-1].split(".")) + ".py"
    return Line(file, place.line, place.function, linecache.getline(file, place.line).strip(), hidden_before)


def _format(frames: list[traceback.FrameSummary]) -> str:
    return textwrap.dedent("".join(traceback.format_list(frames))).rstrip()
