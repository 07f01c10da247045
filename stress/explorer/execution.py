"""One run of the threads under one schedule.

One thread has the turn. Every other is parked in a monitoring callback or blocked on something real; a blocked
thread that is woken parks at its next line. The caller's thread conducts: it alone gives out turns, and before
each choice it waits until every thread is parked or asleep, so the choice never depends on timing.

Threads that the run or its setup starts are adopted and scheduled like the given ones. Older threads run freely.
Assumed atomic: a store to one attribute. Each flag of an Actor has one writer at a time.
"""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from ftsafe._sync import request
from ftsafe.stress.explorer.actor import Actor, stack_from
from ftsafe.stress.explorer.places import Place
from ftsafe.stress.explorer.schedule import STOP, Record, Schedule, Turn
from ftsafe.stress.explorer.sleepers import Sleepers

_SPIN_STEPS, _SPIN_PLACES = 1024, 16
"""That many steps over so few places may be a wait for another thread, which must then get a turn."""
_LONGEST_TURN = 2048 * _SPIN_STEPS
_POLLS = 3
"""So may this many sleeps in one turn."""
_SURE_DEADLOCK, _LIKELY_DEADLOCK = 0.2, 2.0
"""Seconds of standstill: when no thread at all can wake, and when an outsider still might."""


class _Here(threading.local):
    actor: Actor | None = None


here = _Here()


class _OutOfTime(Exception):
    pass


class Execution:
    def __init__(self, schedule: Schedule, sleepers: Sleepers, timeout: float) -> None:
        self.record = Record(schedule)
        self._sleepers = sleepers
        self._timeout = timeout
        self._deadline, self._modules = time.monotonic() + timeout, len(sys.modules)
        self._conductor = threading.get_ident()
        self._actors: list[Actor] = []
        self._given: list[Actor] = []
        self._current: Actor | None = None
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._steps_this_turn = self._sleeps_this_turn = 0
        self._is_over = self._is_aborting = False

    # What the explored threads call.

    def step(self, actor: Actor, place: Place) -> None:
        if self._current is not actor and not self._park(actor):
            return self._step_after_the_end()
        if actor.may_have_woken_another:
            self._notice_woken(actor)
        actor.may_have_woken_another = place.may_wake
        record, key = self.record, place.key
        visit = actor.visits[key] = actor.visits[key] + 1
        self._steps_this_turn += 1
        if key in actor.switches or place.sleeps or not self._steps_this_turn % _SPIN_STEPS:
            self._consider_switch(actor, place, visit)
        if actor.has_just_resumed:
            actor.has_just_resumed = False
            record.resumptions.add(len(record.trace))
        record.visits.append(visit)
        record.trace.append(place)
        return None

    def pass_through(self, actor: Actor) -> None:
        """A line of the standard library's plumbing: no step, but a woken thread waits here for its turn."""
        if self._current is not actor:
            self._park(actor)
        actor.may_have_woken_another, actor.has_just_resumed = True, False

    def adopt(self, thread: threading.Thread, parent: Actor) -> None:
        if not self._is_over and thread.ident is None and all(actor.thread is not thread for actor in self._actors):
            self._enrol(thread, f"started by {self.record.names[parent.family].partition(':')[0]}", parent.family)

    def meet_stranger(self, place: Place | None) -> Actor | None:
        ident = threading.get_ident()
        if ident == self._conductor or self._is_over:
            return None
        for actor in self._actors[len(self._given) :]:
            if actor.thread.native_id == threading.get_native_id() and not actor.is_done:
                here.actor = actor
                return actor
        if place is not None:
            self.record.outside_places.add(place)
        return None

    def blame(self, actor: Actor, error: BaseException | None) -> None:
        is_quiet_exit = isinstance(error, SystemExit) and actor not in self._given
        if self.record.error is None and error is not None and not (self._is_over or is_quiet_exit):
            self.record.error, self.record.culprit = error, actor.number

    def _main(self, number: int, job: Callable[[], object]) -> None:
        actor = self._actors[number]
        try:
            if self._park(actor):
                here.actor = actor
                job()
        except BaseException as error:
            self.blame(actor, error)
        finally:
            here.actor, actor.is_done = None, True
            self._bell.put(None)

    def _park(self, actor: Actor) -> bool:
        """Wait for the turn. Return False if the run is over."""
        actor.is_ready = True
        if not self._is_over:  # read after the write above, and _finish does the reverse, so no wake-up is lost
            self._bell.put(None)
            actor.turn.acquire()
        actor.has_just_resumed = True
        return not self._is_over

    def _step_after_the_end(self) -> None:
        here.actor = None
        if self._is_aborting:
            raise SystemExit  # the one exception that ends a thread quietly

    def _notice_woken(self, actor: Actor) -> None:
        if any(other.is_loose for other in self._actors if other is not actor):
            actor.is_settling = True
            while not self._is_still(but=actor) and self._current is actor:
                time.sleep(0.00002)
            actor.is_settling = False
        marks, rivals = self.record.turns[-1].rivals, self._ready()
        if marks[-1][1] != rivals:
            marks.append((len(self.record.trace), rivals))

    def _consider_switch(self, actor: Actor, place: Place, visit: int) -> None:
        switch, turn = actor.switches.get(place.key, {}).get(visit), self.record.turns[-1]
        if switch is not None and switch.to in self._ready():
            actor.request, turn.ending = switch, "preempted"
            turn.stack = stack_from(sys._getframe())
        elif self._seems_to_wait(place) and self._ready():
            turn.ending = "yielded"
            self.record.doubts.add("a thread that loops or polls had to be made to yield")
        else:
            return
        turn.waiting_at = place
        self._park(actor)

    def _seems_to_wait(self, place: Place) -> bool:
        self._sleeps_this_turn += place.sleeps
        if self._sleeps_this_turn >= _POLLS or self._steps_this_turn >= _LONGEST_TURN:
            return True
        return not self._steps_this_turn % _SPIN_STEPS and len(set(self.record.trace[-_SPIN_STEPS:])) <= _SPIN_PLACES

    # What the conductor does.

    def run(
        self, jobs: Sequence[Callable[[], object]], names: Sequence[str], workers: Sequence[threading.Thread]
    ) -> Record:
        """`workers` are running already, and come under control at their next line."""
        try:
            for number, (job, name) in enumerate(zip(jobs, names, strict=True)):
                thread = threading.Thread(target=self._main, args=(number, job), daemon=True)
                self._given.append(self._enrol(thread, name, number))
            for thread in workers:
                self._enrol(thread, "started by setup", len(self._actors))
            with request.seeing(()):
                for actor in self._given:
                    actor.thread.start()
            self._wait_until(lambda: all(actor.is_ready for actor in self._given) and self._is_still())
            following: Actor | None = self._actors[self.record.schedule.first]
            while following is not None:
                following = self._choose(following, self._run_turn(following))
        except _OutOfTime:
            self._current = None
            time.sleep(0.1)  # for a running thread to park at its next line
            self._report_stuck(TimeoutError(f"did not end within {self._timeout:g} s"))
        finally:
            self._finish()
        return self.record

    def _enrol(self, thread: threading.Thread, name: str, family: int) -> Actor:
        actor = Actor(self, len(self._actors), family, self.record.schedule)
        actor.thread = thread
        self.record.names.append(f"thread {actor.number + 1}: {name}")
        self._actors.append(actor)
        return actor

    def _run_turn(self, actor: Actor) -> Turn:
        actor.is_ready, trace = False, self.record.trace
        turn = Turn(actor.number, len(trace), [(len(trace), self._ready())])
        self.record.turns.append(turn)
        self._steps_this_turn = self._sleeps_this_turn = 0
        self._current = actor
        actor.turn.release()
        seen = -1

        def has_stopped() -> bool:
            nonlocal seen
            before, seen = seen, len(trace)
            if not actor.is_loose:
                return self._is_still()
            return before == seen and self._is_blocked(actor) and seen == len(trace)

        try:
            self._wait_until(has_stopped)
        finally:
            self._current, turn.end = None, len(trace)
        if turn.ending == "still running":
            turn.ending = "ended" if actor.is_done else "blocked"
            turn.stop_number = actor.stops = actor.stops + 1
        return turn

    def _choose(self, actor: Actor, turn: Turn) -> Actor | None:
        if turn.ending == "yielded" and self._given_are_done():
            return None
        if not self._ready() and not self._given_are_done() and not self._wait_for_anyone():
            return None
        ready, count = self._ready(), len(self._actors)
        if not ready:
            return None
        switch, actor.request = actor.request or actor.switches.get(STOP, {}).get(turn.stop_number), None
        if switch is not None and switch.to in ready:
            self.record.applied.append(switch)
            self.record.last_planned_turn = len(self.record.turns)
            return self._actors[switch.to]
        # Its own workers first, so that with no switches the given threads run one after another.
        family = None if turn.ending == "yielded" else actor.family
        order = sorted(ready, key=lambda n: (self._actors[n].family != family, (n - actor.number - 1) % count))
        turn.passed_over = tuple(order[1:]) if turn.stop_number else ()
        return self._actors[order[0]]

    def _wait_for_anyone(self) -> bool:
        """Every thread is blocked. Return False if that is a deadlock."""
        sleepers, since = self._sleepers, time.monotonic()

        def is_decided() -> bool:
            nonlocal since
            if self._ready() or self._given_are_done():
                return True
            outsiders = self._outsiders()
            if any(map(sleepers.wakes_by_itself, outsiders)) or not all(map(sleepers.waits_for_ever, self._loose())):
                since = time.monotonic()
            patience = _SURE_DEADLOCK if all(map(sleepers.waits_for_ever, outsiders)) else _LIKELY_DEADLOCK
            return time.monotonic() - since > patience

        self._wait_until(is_decided)
        if self._ready() or self._given_are_done():
            self.record.doubts.add("a thread was woken by a timer or from outside")
            return True
        self._report_stuck(RuntimeError("deadlock"))
        return False

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        pause = 0.00005
        while not condition():
            if time.monotonic() > self._deadline:
                if self._modules == len(sys.modules):
                    raise _OutOfTime
                # Importing a large library for the first time is slow, but it is progress.
                self._deadline, self._modules = time.monotonic() + self._timeout, len(sys.modules)
            with suppress(Empty):
                self._bell.get(timeout=pause)
            pause = min(pause * 1.5, 0.002)

    def _report_stuck(self, error: Exception) -> None:
        record = self.record
        stuck = [actor for actor in self._actors if not actor.is_done and actor.thread.ident is not None]
        still = [actor for actor in stuck if actor.is_ready or self._sleepers.are_asleep([actor.thread.native_id or 0])]
        record.stacks = {actor.number: actor.stack() if actor in still else [] for actor in stuck}
        self._is_aborting = isinstance(error, TimeoutError)
        if record.error is None:  # otherwise they only wait for the thread that failed
            names = ", ".join(f"thread {actor.number + 1}" for actor in stuck)
            error.args = (f"{names} {error}" if self._is_aborting else f"deadlock: nothing can wake {names}",)
            record.error, record.kind = error, "hang" if self._is_aborting else "deadlock"

    def _finish(self) -> None:
        self._current, self._is_over = None, True
        self._is_aborting |= sys.exception() is not None  # Ctrl-C
        for actor in self._actors:
            if actor.turn.locked():
                actor.turn.release()
        deadline = time.monotonic() + 0.2
        for actor in self._given:
            if actor.thread.ident is not None and (actor.is_done or self._is_aborting):
                actor.thread.join(max(deadline - time.monotonic(), 0))

    # What both ask.

    def _ready(self) -> tuple[int, ...]:
        return tuple(actor.number for actor in self._actors if actor.is_ready)

    def _given_are_done(self) -> bool:
        return all(actor.is_done for actor in self._given)

    def _loose(self, but: Actor | None = None) -> list[int]:
        tasks = []
        for actor in self._actors:
            if actor is not but and actor.is_loose and (task := actor.thread.native_id) is not None:
                if self._sleepers.is_gone(task) or not (self._sleepers.is_exact or actor.thread.is_alive()):
                    actor.is_done = True
                else:
                    tasks.append(task)
        return tasks

    def _outsiders(self) -> list[int]:
        """Also those that are on their way to park or to exit: a collection, for one, has to wait for them."""
        return self._sleepers.outsiders(self._loose())

    def _is_still(self, but: Actor | None = None) -> bool:
        tasks = self._loose(but)
        return not tasks or (self._sleepers.are_asleep(tasks) and tasks == self._loose(but))

    def _is_blocked(self, actor: Actor) -> bool:
        return (
            not actor.is_settling
            and self._is_still()
            and not self._sleepers.at_work(self._outsiders())
            and self._is_still()
            and not actor.is_settling
        )
