"""Which schedule to try next. The order depends on the seed and on what earlier runs did, never on the clock.

The systematic search tries every schedule with one switch, then every one with two, and so on. Real programs
have too many lines for it to get far, so within each level it starts with the steps around writes to shared
state and with steps spread evenly over the run. After a head start it alternates with guesses: both threads
stopped at the same line, which is how a save-and-restore goes wrong, and seeded random schedules.
"""

import random
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple, TypeVar

from ftsafe.stress.explorer.places import WRITES_GLOBAL, WRITES_OBJECT, Place
from ftsafe.stress.explorer.schedule import STOP, Record, Schedule, Switch

Item = TypeVar("Item")

_SMALL = 30
"""With no more possible switches than this, each is tried before the first guess."""
_HEAD_START = 2
_MOST_STEPS_KEPT = 10_000_000


class Branch(NamedTuple):
    schedule: Schedule
    parent: Record
    shared_steps: int
    """How much of the parent's trace it must repeat."""


class Systematic:
    """Yields each schedule once: a run's branches add one switch after its last."""

    def __init__(self, serial: Sequence[Record]) -> None:
        self.complete_up_to = 0
        """Every schedule with this many switches has been handed out."""
        self.doubts: set[str] = set()
        self._level = deque(map(_branches, serial))
        self._next_level: deque[Iterator[Branch]] = deque()
        self._steps_kept = 0

    def next(self) -> Branch | None:
        while self._level or self._next_level:
            if not self._level:
                self._level, self._next_level = self._next_level, deque()
                self.complete_up_to += 1
            if (branch := next(self._level[0], None)) is not None:
                self._level.rotate(-1)
                return branch
            self._level.popleft()
        return None

    def learn(self, branch: Branch, record: Record) -> None:
        shared = branch.shared_steps
        if not record.is_faithful or record.trace[:shared] != branch.parent.trace[:shared]:
            self.doubts.add("the threads did not repeat themselves under the same schedule")
        elif self._steps_kept > _MOST_STEPS_KEPT:
            self.doubts.add("there were too many runs to remember")
        else:
            self._steps_kept += len(record.trace) + 100
            self._next_level.append(_branches(record))


def head_start(serial: Sequence[Record], is_symmetric: bool) -> int:
    singles = sum(len(_contested_steps(record)) for record in (serial[:1] if is_symmetric else serial))
    return singles if singles <= _SMALL else _HEAD_START


def guesses(serial: Sequence[Record], seed: int) -> Iterator[Schedule]:
    return _alternate(_mirrors(serial), _random_schedules(serial, random.Random(seed)))


def _branches(record: Record) -> Iterator[Branch]:
    first, switches = record.followed
    turns = record.turns[record.last_planned_turn :]
    starts = [turn.start for turn in turns]

    def preemptions() -> Iterator[Branch]:
        for index in _promising_first(record, _contested_steps(record)):
            turn = turns[bisect_right(starts, index) - 1]
            for rival in next(rivals for start, rivals in reversed(turn.rivals) if start <= index):
                switch = Switch(turn.thread, record.trace[index].key, record.visits[index], rival)
                yield Branch(Schedule(first, (*switches, switch)), record, index)

    other_successors = (
        Branch(Schedule(first, (*switches, Switch(turn.thread, STOP, turn.stop_number, rival))), record, turn.end)
        for turn in turns
        for rival in turn.passed_over
    )
    return _alternate(preemptions(), other_successors)


def _contested_steps(record: Record, thread: int | None = None) -> list[int]:
    """Return the steps since the last planned switch before which another thread could have run."""
    steps: list[int] = []
    for turn in record.turns[record.last_planned_turn :]:
        ends = [start for start, _ in turn.rivals[1:]] + [turn.end]
        for (start, rivals), end in zip(turn.rivals, ends, strict=True):
            if rivals and thread in (None, turn.thread):
                steps += range(start + (start in record.resumptions), end)
    return steps


def _promising_first(record: Record, steps: list[int]) -> Iterator[int]:
    first_visits = _first_visits_by_heat(record, steps)
    hot = chain.from_iterable(_spread(first_visits[heat]) for heat in (WRITES_GLOBAL, WRITES_OBJECT, 0))
    # Runs that differ only in an earlier switch would otherwise all try the same step first.
    shift = sum(switch.key for switch in record.applied) % max(len(steps), 1)
    seen = set()
    for index in _alternate(_spread(steps[shift:] + steps[:shift]), hot):
        if index not in seen:
            seen.add(index)
            yield index


def _first_visits_by_heat(record: Record, steps: list[int]) -> list[list[int]]:
    """A step is as hot as the line before it: that line's write is what another thread would see."""
    groups: list[list[int]] = [[], [], []]
    trace, visits = record.trace, record.visits
    for index in steps:
        if visits[index] == 1:
            place: Place = trace[index]
            groups[max(trace[index - 1].heat, min(place.heat, WRITES_OBJECT))].append(index)
    return groups


def _mirrors(serial: Sequence[Record]) -> Iterator[Schedule]:
    def of(record: Record) -> Iterator[Schedule]:
        first = record.schedule.first
        reached = {other.schedule.first: set(_places_of(other)) for other in serial if other is not record}
        for index in _promising_first(record, _contested_steps(record, first)):
            place, visit = record.trace[index], record.visits[index]
            for other, places in reached.items():
                if place in places:
                    there, back = Switch(first, place.key, visit, other), Switch(other, place.key, visit, first)
                    yield Schedule(first, (there, back))

    return _alternate(*map(of, serial))


def _places_of(record: Record) -> Iterator[Place]:
    turns = (turn for turn in record.turns if turn.thread == record.schedule.first)
    return chain.from_iterable(record.trace[turn.start : turn.end] for turn in turns)


def _random_schedules(serial: Sequence[Record], chance: random.Random) -> Iterator[Schedule]:
    pools: dict[int, list[tuple[Record, list[int]]]] = {}
    for record in serial:
        for thread in range(len(record.names)):
            steps = [i for turn in record.turns if turn.thread == thread for i in range(turn.start, turn.end)]
            groups = [steps, *_first_visits_by_heat(record, steps)]
            pools.setdefault(thread, []).extend((record, group) for group in groups if group)
    threads = [thread for thread, found in pools.items() if found]
    while len(threads) > 1:
        first = thread = chance.randrange(len(serial))
        switches = []
        for _ in range(chance.choice((2, 2, 2, 3, 3, 4, 6))):
            if thread not in threads or chance.random() < 0.2:
                thread = chance.choice(threads)
            record, steps = chance.choice(pools[thread])
            index, to = chance.choice(steps), chance.choice([other for other in threads if other != thread])
            switches.append(Switch(thread, record.trace[index].key, record.visits[index], to))
            thread = to
        yield Schedule(first, tuple(switches))


def _spread(items: Sequence[Item]) -> Iterator[Item]:
    """Yield the middle, then the quarters, and so on: a wide window is hit early wherever it lies."""
    spans = deque([(0, len(items))])
    while spans:
        low, high = spans.popleft()
        if low < high:
            middle = (low + high) // 2
            yield items[middle]
            spans += (low, middle), (middle + 1, high)


def _alternate(*sources: Iterable[Item]) -> Iterator[Item]:
    return (item for group in zip_longest(*sources) for item in group if item is not None)
