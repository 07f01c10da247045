"""A holder that finds, half way, that it needs more of the lock.

It waits until the holders that conflict have left, or have stopped to upgrade too, which the wait-for graph sees as a
cycle. What it then has becomes a part of its own claim.
"""

from __future__ import annotations

from collections.abc import Callable, Set
from types import FrameType

from ftsafe._sync import request
from ftsafe._sync.claims import Claim, Wait
from ftsafe._sync.modes import writing


class _Upgrade(Claim):
    part_of: Claim

    def __init__(self, holder: Claim, things: Set[object], advice: str) -> None:
        self.part_of, self.advice = holder, advice
        self.waited: Wait | None = None
        super().__init__(holder.lock, writing(things), holder.what)

    def may_work_for(self, holder: Claim) -> bool:
        return self.part_of.may_work_for(holder)

    def make_wait(self, claim: Claim, frame: FrameType) -> Wait:
        self.waited = self.part_of.make_wait(claim, frame)
        return self.waited

    @property
    def thread(self) -> int | None:
        """The holder may be a generator's, which moves from thread to thread."""
        return self.part_of.thread

    @thread.setter
    def thread(self, _: int | None) -> None:
        pass


def upgrade(holder: Claim, things: Set[object], advice: str, widen: Callable[[], None]) -> tuple[Claim, ...]:
    """Get exclusive access to `things` for `holder`, whose mode `widen` must then extend to them.

    Any thread of its request may call this. Returns the holders that it had to pass, as they were waiting for it.
    """
    claim, stack, lock = _Upgrade(holder, things, advice), request.blocks.get(), holder.lock
    try:
        holder.owned += (claim,)  # first, so that the request's other threads never wait for it
        claim.acquire()
        widen()
        lock.writers[holder] = True
        _end(holder, claim, stack)
    except BaseException as error:
        claim.abandon(error)
        _end(holder, claim, stack)
        raise
    wait, claim.waited = claim.waited, None  # they refer to each other, and the wait to the caller's frames
    return wait.passed if wait else ()


def _end(holder: Claim, claim: Claim, stack: request.Stack) -> None:
    if not holder.is_open:  # its own thread has ended it meanwhile
        holder.release()
    claim.release()
    holder.owned = tuple(each for each in holder.owned if each is not claim)
    request.blocks.set(stack)
