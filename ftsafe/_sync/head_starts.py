"""Waits that guard nothing: another thread is finding out something that the waiter would do well to know.

The waiter could go on at once, as it would on stock, and the other may even be waiting for it. So these waits are
short, and they poll: the one who goes first then owes the others nothing, whatever becomes of it.
"""

import _thread
from collections.abc import Callable, Hashable
from time import monotonic, sleep
from typing import TypeVar

from ftsafe._process.fork import after_fork

Result = TypeVar("Result")

LONGEST = 2.0
"""In seconds. More would make callers with a deadline of their own fail beside a call that only reads."""
_workers: dict[Hashable, int] = {}
after_fork(_workers.clear)


def give_way(thread: int | None, is_useful: Callable[[], bool], since: float) -> None:
    """Wait for `thread` while that `is_useful`, up to `LONGEST` after `since`."""
    while thread != _thread.get_ident() and (waited := monotonic() - since) < LONGEST:
        sleep(max(0.005, waited / 8))  # or hundreds of waiters would take the processor from it
        if not is_useful():
            return


def after_the_first(key: Hashable, fill: Callable[[], Result]) -> Result:
    """Call `fill`, which looks in a cache and fills it. A burst of threads that all miss leaves the work to one."""
    thread = _workers.setdefault(key, _thread.get_ident())
    give_way(thread, lambda: key in _workers, monotonic())
    try:
        return fill()
    finally:
        _workers.pop(key, None)
