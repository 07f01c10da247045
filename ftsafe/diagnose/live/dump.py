"""Printing the wait-for graph of a stuck process, on the signal that FTSAFE_DUMP_SIGNAL names."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import nullcontext
from time import monotonic
from types import FrameType

from ftsafe._errors import warn_and_go_on
from ftsafe._process.interrupts import suppress
from ftsafe._sync.stacks import describe, places, stack_of
from ftsafe._sync.waits import awaited_by, graph
from ftsafe.diagnose.live.stats import living_locks, thread_name

_UNFIT = ("SIGKILL", "SIGSTOP", "SIGINT", "SIGTERM", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGCHLD")
"""They cannot be caught, or a program needs their usual effect."""


class _Handler:
    def __init__(self, earlier: Callable[[int, FrameType | None], object] | int | None) -> None:
        self.earlier = earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        with suppress(OSError):
            os.write(2, wait_for_graph().encode(errors="backslashreplace"))  # sys.stderr may be in mid-write
        if callable(self.earlier):
            self.earlier(number, frame)


def dump_on(typed: str) -> None:
    """Print the graph on that signal, and then call the handler that it had."""
    name = typed.strip().upper().removeprefix("SIG")
    chosen = next((each for each in signal.Signals if name in (each.name[3:], str(each.value))), None)
    if chosen is None or chosen.name in _UNFIT:
        raise ValueError(f"FTSAFE_DUMP_SIGNAL is a signal that is free for this, such as USR1, not {typed!r}.")
    if isinstance(earlier := signal.getsignal(chosen), _Handler):
        return
    if threading.current_thread() is threading.main_thread():
        signal.signal(chosen, _Handler(earlier))
    else:
        warn_and_go_on("FTSAFE_DUMP_SIGNAL has no effect: only the main thread sets handlers. Install ftsafe there.")


def wait_for_graph() -> str:
    """Return who waits for whom and who holds what, with their stacks."""
    stories: list[tuple[str, object]] = []
    now = monotonic()
    with nullcontext() if graph.mutex._is_owned() else graph:  # type: ignore[attr-defined]
        for wait in list(graph.waits.values()):  # under the mutex none of them can leave, so its frames can be read
            if claim := wait.claim:
                holders = ", ".join(f"{each.what} {_on(each.thread)}" for each in wait.in_the_way())
                story = f"{claim.what} {_on(claim.thread)} has waited {now - wait.began:.1f} s for {claim.lock.name}"
                story += f", held by {holders}"
            else:
                works = ", ".join(_on(thread) if thread else "that has not started" for thread in awaited_by(wait))
                story = f"The code {_on(wait.thread)} has waited {now - wait.began:.1f} s for work {works}"
            stories.append((story, wait.stack or places(wait.frame)))
    waiting = len(stories)
    for lock in living_locks():
        for claim, since in lock.holders.copy().items():
            story = f"{claim.what} {_on(claim.thread)} has held {lock.name} for {now - (since or now):.1f} s"
            stories.append((story, stack_of(claim.thread)))
    head = f"ftsafe in process {os.getpid()}: {waiting} waiting, {len(stories) - waiting} holding"
    return "\n".join([head, *(describe(story, stack) if stack else f"{story}." for story, stack in stories), ""])


def _on(thread: int | None) -> str:
    return "in a suspended generator" if thread is None else f"on thread {thread_name(thread)!r}"
