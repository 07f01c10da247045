"""Waiting for a lock without blocking the event loop, on asyncio or trio."""

import asyncio
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ftsafe._process.interrupts import suppress
from ftsafe._sync import request, stalls
from ftsafe._sync.claims import Claim, Wait
from ftsafe._sync.generators import follow_generator
from ftsafe._sync.stacks import places


class _TaskWait(Wait):
    """In the graph a task stands for itself, under a number that no thread has: its loop goes on."""

    is_for_a_task = True

    def __init__(self, claim: Claim, frame: FrameType) -> None:
        # No frame is kept. They are unlinked while the task is suspended, and one of them holds this wait, so the
        # cycle would leave the task's variables to the collector.
        super().__init__(claim, None)
        self.thread, self.stack = -1 - self.number, places(frame)
        self._trio: Any = None if _asyncio_task() else sys.modules.get("trio")
        self._call_soon: Callable[..., object] = (
            self._trio.lowlevel.current_trio_token().run_sync_soon
            if self._trio
            else asyncio.get_running_loop().call_soon_threadsafe
        )
        self._event = (self._trio or asyncio).Event()

    def wake(self) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._call_soon(lambda: self._event.set())

    async def pause(self, seconds: float) -> None:
        if self._trio:
            with self._trio.move_on_after(seconds):
                await self._event.wait()
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if seconds == float("inf") else seconds):
                    await self._event.wait()
        self._event = type(self._event)()


class Awaited:
    """`async with Awaited(claim):`. A task that is cancelled while it waits leaves no trace."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim

    async def __aenter__(self) -> None:
        claim, waits = self._claim, list[_TaskWait]()
        # A task has in its context the blocks of the task that started it, which does not wait with it.
        own = [
            block
            for block in request.current()
            if isinstance(block, Claim) and block.thread == claim.thread and block.opener in (None, current_task())
            if block not in claim.strangers
        ]
        claim.opener = current_task()

        def make_wait(claim: Claim, frame: FrameType) -> Wait:
            waits.append(wait := _TaskWait(claim, frame))
            for held in own:
                held.task = wait.thread
            return wait

        claim.make_wait, claim.is_dormant = make_wait, True
        try:
            claim.acquire()
            for wait in waits:
                while claim.wait:
                    await wait.pause(wait.next_pause(stalls.interval(wait)))
                    if claim.wait:
                        stalls.check(wait)
                wait.conclude()
            claim.is_dormant = False
            follow_generator(claim)
        except BaseException as error:
            claim.lock.withdraw(claim)
            claim.abandon(error)
            claim.opener = None  # the task holds the error, whose traceback holds the claim
            raise
        finally:
            waits.clear()  # they and the claim refer to each other

    async def __aexit__(self, *exc_info: object) -> None:
        self._claim.release()
        self._claim.opener = None


def current_task() -> object:
    """Return the running task of asyncio or trio, or None."""
    with suppress(KeyError, RuntimeError):
        return _asyncio_task() or sys.modules["trio"].lowlevel.current_task()
    return None


def _asyncio_task() -> object:
    with suppress(RuntimeError):
        return asyncio.current_task()
    return None
