"""A shared/exclusive lock: many threads in together, or one alone.

Guarantees:

- Phase-fair. A waiting writer stops new readers; when it leaves, every reader that queued goes in before the
  next writer. Neither side starves.
- A nested shared entry passes waiting writers, and the exclusive owner may enter again in either mode.
- No upgrade in place: two upgraders would wait for each other, so asking raises UpgradeError.
- A wait that times out or is interrupted leaves the gate as if it had never been asked.

Whoever leaves admits the next in line and only then wakes them, so a newcomer cannot slip in between. The
mutex is re-entrant because a finalizer may use the gate on a thread that is in the middle of these methods.
Holders are named by thread id unless the caller gives a `holder`, for holds that outlive or change threads.
"""

from _thread import RLock, allocate_lock, get_ident
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from ftsafe._process.fork import ForkAware, renewed


class UpgradeError(RuntimeError):
    """A shared holder asked for exclusive entry."""


class _Waiter:
    def __init__(self, holder: Hashable, is_writer: bool) -> None:
        self.holder = holder
        self.is_writer = is_writer
        self.is_admitted = False
        self.alarm = allocate_lock()
        self.alarm.acquire()


class Gate(ForkAware):
    def __init__(self) -> None:
        super().__init__()
        self._mutex = RLock()
        self._readers: dict[Hashable, int] = {}
        self._writer: Hashable = None
        self._writer_depth = 0
        self._queue: list[_Waiter] = []

    def acquire_shared(self, timeout: float | None = None, holder: Hashable = None) -> bool:
        """Enter beside other readers. Return False if `timeout` seconds pass first."""
        holder = holder or get_ident()
        with self._mutex:
            if (self._writer is None and not self._queue) or holder in self._readers or self._writer == holder:
                self._readers[holder] = self._readers.get(holder, 0) + 1
                return True
        return self._wait(_Waiter(holder, is_writer=False), timeout)

    def release_shared(self, holder: Hashable = None) -> None:
        holder = holder or get_ident()
        with self._mutex:
            depth = self._readers.get(holder)
            if depth is None:
                raise RuntimeError("released a gate that was not entered shared")
            if depth > 1:
                self._readers[holder] = depth - 1
                return
            del self._readers[holder]
            if self._queue:
                self._admit()

    def acquire_exclusive(self, timeout: float | None = None, holder: Hashable = None) -> bool:
        """Enter alone. Return False if `timeout` seconds pass first."""
        holder = holder or get_ident()
        with self._mutex:
            if self._writer == holder or (self._writer is None and not self._readers and not self._queue):
                self._writer = holder
                self._writer_depth += 1
                return True
            if holder in self._readers:
                raise UpgradeError("cannot take a gate exclusively from inside a shared section of it")
        return self._wait(_Waiter(holder, is_writer=True), timeout)

    def release_exclusive(self, holder: Hashable = None) -> None:
        with self._mutex:
            if self._writer != (holder or get_ident()):
                raise RuntimeError("released a gate that was not entered exclusively")
            self._writer_depth -= 1
            if not self._writer_depth:
                self._writer = None
                self._admit(readers_first=True)

    def holds_shared(self, holder: Hashable = None) -> bool:
        return (holder or get_ident()) in self._readers

    def holds_exclusive(self, holder: Hashable = None) -> bool:
        return self._writer == (holder or get_ident())

    @property
    def waiting(self) -> int:
        """How many are queued."""
        return len(self._queue)

    @contextmanager
    def shared(self) -> Iterator[None]:
        holder = get_ident()
        self.acquire_shared()
        try:
            yield
        finally:
            self.release_shared(holder)

    @contextmanager
    def exclusive(self, timeout: float | None = None, what: str = "the gate") -> Iterator[None]:
        holder = get_ident()
        if not self.acquire_exclusive(timeout):
            raise TimeoutError(f"other threads kept {what} for more than {timeout:g} s")
        try:
            yield
        finally:
            self.release_exclusive(holder)

    def after_fork(self) -> None:
        me = get_ident()
        self._mutex = renewed(self._mutex)
        self._queue = []
        self._readers = {me: self._readers[me]} if me in self._readers else {}
        if self._writer != me:
            self._writer, self._writer_depth = None, 0

    def _wait(self, waiter: _Waiter, timeout: float | None) -> bool:
        try:
            with self._mutex:
                self._queue.append(waiter)
                self._admit()  # the gate may have opened since the caller looked
            if waiter.alarm.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
                return True
        except BaseException:
            if self._withdraw(waiter):
                (self.release_exclusive if waiter.is_writer else self.release_shared)(waiter.holder)
            raise
        return self._withdraw(waiter)

    def _withdraw(self, waiter: _Waiter) -> bool:
        """Leave the queue. Return True if the waiter was admitted at the last moment."""
        with self._mutex:
            if waiter in self._queue:
                self._queue.remove(waiter)
                self._admit()  # readers may have queued behind this writer alone
            return waiter.is_admitted

    def _admit(self, *, readers_first: bool = False) -> None:
        if self._writer is not None:
            return
        for waiter in self._queue.copy():
            if not waiter.is_writer:
                self._let_in(waiter)
            elif not readers_first:
                break
        if self._queue and not self._readers and self._writer is None:
            self._let_in(self._queue[0])

    def _let_in(self, waiter: _Waiter) -> None:
        if waiter.is_admitted:  # by a finalizer that ran inside _admit
            return
        waiter.is_admitted = True
        if waiter.is_writer:
            self._writer, self._writer_depth = waiter.holder, 1
        else:
            self._readers[waiter.holder] = self._readers.get(waiter.holder, 0) + 1
        self._queue.remove(waiter)
        waiter.alarm.release()
