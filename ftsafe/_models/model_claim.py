"""What the claims of all calls have in common, and how one passes a call that may last for ever.

A method with an endless loop, or a call that waits for another thread, may need the very call that it keeps out. So
such a call *has gaps*: its layers' calls take claims of their own. Another call then goes past it in two cases.

- The other is a call of a layer that the first has not written to, and is not in the middle of.
- All that one of them writes are plain attributes whose names the code of the other never reads.
"""

from collections.abc import Collection, Set
from time import monotonic
from types import FrameType
from typing import Any

from ftsafe._models.mutexes import Taken, WaitWithMutexes
from ftsafe._process.threads import busy_share, cpu_seconds, is_runnable
from ftsafe._sync.claims import Claim
from ftsafe._sync.waits import graph

_SECONDS_OF_A_GUESS = 0.25
"""A holder that is idle for so long gives up a guessed turn. Its barriers still stop it before it writes."""


class ModelClaim(Claim):
    """A claim for the length of one call of `target`. Call `end` after `begin`, even if that raises."""

    is_inherited = True
    target: Any
    mode: Any
    may_be_endless = False
    """It is a method that is not known to end."""
    is_open_ended = False
    """It never will be: it is a generator, or has a `while` loop."""
    is_inside: Set[int] | None = None
    """Once it has waited for another thread: the modules whose calls it was in."""
    lets_modes_change = False
    is_a_guess = False
    """It has begun with a turn only because its code looks as if it writes, and has not written yet."""
    streams: Any = None
    """What `stream_order.begin` gave."""
    written: frozenset[str] | None = frozenset()
    """The attributes that it has its turn for, or None if that is for more than plain attributes."""

    def begin(self) -> None:
        raise NotImplementedError

    def end(self, *, has_returned: bool) -> None:
        raise NotImplementedError

    def modules(self) -> Collection[int]:
        raise NotImplementedError

    def names_read(self) -> Set[str]:
        raise NotImplementedError

    def has_gaps(self) -> bool:
        return self.may_be_endless or self.is_inside is not None

    def may_work_for(self, holder: Claim) -> bool:
        return (
            isinstance(holder, ModelClaim) and holder.target is not self.target and id(self.target) in holder.modules()
        )

    def may_pass(self, holder: "ModelClaim") -> bool:
        if holder.has_gaps() and self.may_work_for(holder) and holder.mode.writes.isdisjoint(self.modules()):
            return not holder.is_inside or holder.is_inside.isdisjoint(self.modules())
        may_look = self.is_a_guess or self.has_gaps() or holder.has_gaps()
        return may_look and self._hides_from(holder) and holder._hides_from(self)

    def _hides_from(self, other: "ModelClaim") -> bool:
        if self.is_a_guess:  # which only keeps calls from beginning together
            return not other.is_a_guess
        if not (written := self.written):
            return written is not None and not self.mode.writes
        return other.names_read().isdisjoint({"*", *written}) and written.isdisjoint(other.written or ())


class WaitOfACall(WaitWithMutexes):
    """`claim` is the call itself, or its upgrade."""

    def __init__(self, claim: Claim, frame: FrameType, call: ModelClaim, taken: list[Taken]) -> None:
        super().__init__(claim, frame)
        self.call, self.taken = call, taken
        self._passed: dict[Claim, object] = {}
        """With what each had written by then. A holder names what it is about to write before it looks for others."""
        self._look()

    def may_pass(self, holder: Claim) -> bool:
        return holder in self._passed and self._passed[holder] is getattr(holder, "written", None)

    def _look(self) -> list[ModelClaim]:
        """Return the calls that are in the way."""
        written = {each: each.written for each in self.claim.blockers() if isinstance(each, ModelClaim)}
        self._passed.update({each: written[each] for each in filter(self.call.may_pass, written)})
        return list(written)

    def sleep(self, seconds: float) -> None:
        holders = self._look()
        if any(map(self.may_pass, holders)):
            with graph:
                self.claim.lock.examine(self.claim)
        guesses = {each: cpu_seconds(each.thread) for each in holders if each.is_a_guess and each.thread}
        began = monotonic()
        super().sleep(min(seconds, _SECONDS_OF_A_GUESS) if guesses else seconds)
        if (slept := monotonic() - began) >= _SECONDS_OF_A_GUESS:
            for holder, before in guesses.items():
                thread = holder.thread or 0
                if cpu_seconds(thread) - before < busy_share() * slept and not is_runnable(thread) and holder.shrink():
                    self.claim.lock.departed(holder)
