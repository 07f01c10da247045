"""A schedule, and the record of a run that followed one."""

from dataclasses import dataclass, field
from traceback import FrameSummary
from typing import Literal, NamedTuple

from ftsafe.stress.explorer.places import Place

STOP = 0
"""In place of a key: the thread has blocked or ended."""

Ending = Literal["preempted", "yielded", "blocked", "ended", "still running"]


class Switch(NamedTuple):
    """When `thread` comes to the place `key` for the `visit`th time, run `to` instead.

    Counting visits to one place, not steps, keeps a schedule valid when a cache elsewhere is warm or cold.
    """

    thread: int
    key: int
    visit: int
    to: int


class Schedule(NamedTuple):
    """`first` starts. Except at `switches`, a thread runs until it blocks or ends."""

    first: int
    switches: tuple[Switch, ...] = ()


@dataclass(slots=True)
class Turn:
    thread: int
    start: int
    """Its first step's index in the trace."""
    rivals: list[tuple[int, tuple[int, ...]]]
    """The threads that could have run instead, from each index on."""
    end: int = 0
    ending: Ending = "still running"
    stop_number: int = 0
    passed_over: tuple[int, ...] = ()
    """The threads that could have had the next turn, after a block or an end."""
    waiting_at: Place | None = None
    stack: list[FrameSummary] = field(default_factory=list)


@dataclass
class Record:
    schedule: Schedule
    trace: list[Place] = field(default_factory=list)
    visits: list[int] = field(default_factory=list)
    resumptions: set[int] = field(default_factory=set)
    """Steps that directly follow a switch to their thread. Preempting there would only undo that switch."""
    turns: list[Turn] = field(default_factory=list)
    applied: list[Switch] = field(default_factory=list)
    last_planned_turn: int = 0
    names: list[str] = field(default_factory=list)
    doubts: set[str] = field(default_factory=set)
    """Reasons why some interleavings may have been out of the schedule's control."""
    outside_places: set[Place] = field(default_factory=set)
    """What threads that are older than the run were seen to do meanwhile."""
    error: BaseException | None = None
    kind: Literal["exception", "check", "deadlock", "hang"] = "exception"
    culprit: int | None = None
    stacks: dict[int, list[FrameSummary]] = field(default_factory=dict)
    """Of the threads that never ended."""

    @property
    def followed(self) -> Schedule:
        return Schedule(self.schedule.first, tuple(self.applied))

    @property
    def is_faithful(self) -> bool:
        return len(self.applied) == len(self.schedule.switches)
