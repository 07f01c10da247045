"""Admission for blocks that change a setting which has to stay process-wide.

Blocks that agree share. Blocks that disagree take turns, in order of arrival. The wait is bounded, because a
program that is correct on the stock library may have one block waiting for the other: after `patience` seconds
the newcomer goes ahead, with a warning.

A thread's own blocks nest freely. Two threads that share a setting and then both nest a different one would
wait for each other, so a nested block may pass a thread that is itself waiting here: that thread cannot be
using its setting, and it stays put until the setting is back.
"""

import warnings
from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Condition
from typing import Generic, TypeVar

from ftsafe._errors import FtsafeWarning
from ftsafe._process.fork import ForkAware

Wish = TypeVar("Wish")


class _Claim(Generic[Wish]):
    def __init__(self, wish: Wish) -> None:
        self.wish = wish
        self.thread = get_ident()


class Turns(ForkAware, Generic[Wish]):
    def __init__(self, disagree: Callable[[Wish, Wish], bool], patience: float) -> None:
        super().__init__()
        self.patience = patience
        self._disagree = disagree
        self._changed = Condition()
        self._inside: list[_Claim[Wish]] = []
        self._queue: list[_Claim[Wish]] = []

    @contextmanager
    def taking(self, wish: Wish, what: str) -> Iterator[None]:
        """Wait until no other thread's block disagrees with `wish`. `what` names the block in the warning."""
        claim = _Claim(wish)
        try:
            if not self._enter(claim):
                warnings.warn(
                    f"{what} waited {self.patience:g} s for another thread's block with a different setting, "
                    "and now overrides it. The original comes back when both have ended.",
                    FtsafeWarning,
                    stacklevel=3,
                )
            yield
        finally:
            with self._changed:
                for claims in (self._queue, self._inside):
                    if claim in claims:
                        claims.remove(claim)
                self._changed.notify_all()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def after_fork(self) -> None:
        self._changed = Condition()
        self._queue = []
        self._inside = [claim for claim in self._inside if claim.thread == get_ident()]

    def _enter(self, claim: _Claim[Wish]) -> bool:
        with self._changed:
            self._queue.append(claim)
            self._changed.notify_all()  # a nested block may now pass this thread
            in_time = self._changed.wait_for(lambda: self._may_enter(claim), self.patience)
            self._queue.remove(claim)
            self._inside.append(claim)
            self._changed.notify_all()
            return in_time

    def _may_enter(self, claim: _Claim[Wish]) -> bool:
        own = [held for held in self._inside if held.thread == claim.thread]
        if not own:
            return not self._opposed(claim, self._inside + self._queue[: self._queue.index(claim)])
        if any(self._opposed(held, self._inside[self._inside.index(held) :]) for held in own):
            return False  # another thread passed this one, and its setting is still in force
        parked = {waiting.thread for waiting in self._queue}
        return not self._opposed(claim, [held for held in self._inside if held.thread not in parked])

    def _opposed(self, claim: _Claim[Wish], others: list[_Claim[Wish]]) -> bool:
        return any(other.thread != claim.thread and self._disagree(claim.wish, other.wish) for other in others)
