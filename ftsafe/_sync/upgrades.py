"""A holder that finds, half way, that it needs more of the lock.

It waits until the other holders have left, or have stopped to upgrade too, which the wait-for graph sees as a cycle of
readers. The program did not ask to stop there, and may hold a mutex of its own. So a holder that is blocked on a mutex
counts as stopped as well: it may be waiting for the one that upgrades.
"""

from __future__ import annotations

from ftsafe._sync import request, stalls, waits
from ftsafe._sync.lock import Claim
from ftsafe._sync.modes import Mode

_SECONDS_BETWEEN_LOOKS = 0.05


class _UpgradeWait(waits.Wait):
    _blocked: list[Claim] | None = None

    def sleep(self, seconds: float) -> None:
        super().sleep(min(seconds, _SECONDS_BETWEEN_LOOKS))
        holders = list(self.claim.blockers()) if self.claim.wait else []
        on_a_mutex = [holder for holder in holders if stalls.is_blocked_on_a_mutex(holder.thread)]
        stopped = [holder for holder in holders if holder in on_a_mutex or self._is_upgrading(holder)]
        before, self._blocked = self._blocked, holders if on_a_mutex and stopped == holders else None
        if self._blocked and self._blocked == before:  # twice, since any mutex is contended now and then
            with waits.graph:
                if not any(each.is_explicit or each not in holders for each in self.claim.blockers()):
                    waits.let_in(self.claim, holders)

    @staticmethod
    def _is_upgrading(holder: Claim) -> bool:
        return isinstance(waits.graph.waits.get(holder.thread or 0), _UpgradeWait)


class _Upgrade(Claim):
    make_wait = staticmethod(_UpgradeWait)

    def __init__(self, holder: Claim, mode: Mode) -> None:
        self._holder = holder
        super().__init__(holder.lock, mode, holder.what)

    @property
    def thread(self) -> int | None:
        """The holder may be a generator's, which moves from thread to thread."""
        return self._holder.thread

    @thread.setter
    def thread(self, _: int | None) -> None:
        pass


def upgrade(holder: Claim, mode: Mode) -> None:
    """Give `holder`'s request `mode` as well, until `holder` is released. Any thread of the request may call this."""
    claim, stack = _Upgrade(holder, mode), request.blocks.get()

    def end() -> None:
        holder.owned = ()
        claim.release()

    holder.owned += (claim,)  # first, so that the request's other threads never wait for it
    holder.on_close(end)
    try:
        claim.acquire()
    except BaseException:
        claim.release()
        raise
    finally:
        request.blocks.set(stack)
    if not holder.is_open:
        end()
