"""A block that is open in a generator goes with the generator, wherever it is resumed.

A server may run each `next()` on any worker, in a fresh copy of the context. `sys.monitoring` reports when that one
function is resumed and when it yields, and the block is put on and taken off there. Python 3.11 has no such events.
"""

from __future__ import annotations

import _thread
import sys
from contextlib import ExitStack
from types import CodeType, FrameType

from ftsafe._process.fork import LeafLock
from ftsafe._process.monitoring import Monitor, frame_of
from ftsafe._sync import request
from ftsafe._sync.request import Block

_CO_GENERATORS = 0x20 | 0x200  # plain and async, as in inspect, which is slow to import
_ENTERING = {"__enter__", "__aenter__", "enter_context", "enter_async_context"}
POOLS = (
    "concurrent.futures.",
    "multiprocessing.",
    "anyio.",
    "trio.",
    "starlette.",
    "ftsafe._overrides.",
    "ftsafe.pool",
)
_FIXTURES = ("_pytest.", "pluggy.", "pytest_", "anyio.pytest_plugin", "behave.")
_AFTER_AN_AWAIT = 3
_lock = LeafLock()


class _Generator:
    def __init__(self) -> None:
        self.blocks: request.Stack = ()
        self.until_it_yields = ExitStack()


_generators: dict[FrameType, _Generator] = {}


def follow_generator(block: Block, opener: FrameType | None = None) -> None:
    """Call from `__enter__`, or give the `opener`. If the `with` statement is in a generator, tie `block` to that."""
    frame = _generator_entering(opener or sys._getframe(1))
    if frame is None or not _monitor.is_available():
        return
    with _lock:
        generator = _generators.setdefault(frame, _Generator())
        generator.blocks = (block, *generator.blocks)
    Block.on_close(block, lambda: _forget(frame, block))
    # Left on afterwards, since each change stops every thread.
    _monitor.watch(frame.f_code, "PY_RESUME", "PY_YIELD")
    _monitor.watch_everywhere("PY_THROW")  # this one cannot be had for one function


def _generator_entering(frame: FrameType | None) -> FrameType | None:
    """Look through context managers, those made from generators included, for the code that asked for the block."""
    while frame is not None:
        if frame.f_code.co_name not in _ENTERING:
            if (driver := _driver_of(frame)) is frame:
                return None
            if driver is None or driver.f_code.co_name not in _ENTERING:
                return frame
            frame = driver
        frame = frame.f_back
    return None


def _driver_of(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_flags & _CO_GENERATORS:
        frame = frame.f_back
    return frame


def _on_resume(code: CodeType, offset: int, thrown: object = None) -> None:
    if not _generators or (generator := _generators.get(frame_of(code))) is None:
        return
    for block in generator.blocks:
        block.thread = _thread.get_ident()
        if getattr(block, "idleness", None):  # a stream that is read slowly is not stuck
            block.idleness = None  # type: ignore[attr-defined]
    stack = request.current()
    if missing := tuple(block for block in generator.blocks if block not in stack):
        request.blocks.set((*missing, *stack))
        generator.until_it_yields.callback(_take_off, missing)
        generator.until_it_yields.enter_context(request.on_this_thread(missing))


def _on_yield(code: CodeType, offset: int, value: object) -> None:
    if (generator := _generators.get(frame := frame_of(code))) is None:
        return
    if code.co_code[offset + 3] & 3 == _AFTER_AN_AWAIT:  # says the RESUME that follows; the task is still its own
        return
    generator.until_it_yields.close()
    driver = getattr(_driver_of(frame), "f_globals", {}).get("__name__", POOLS[0])
    if not driver.startswith(_FIXTURES):  # whose blocks are meant for the test
        is_nobodys = driver.startswith(POOLS)
        _take_off(tuple(block for block in generator.blocks if is_nobodys or not block.reaches_callers))
    stack = request.blocks.get()
    for block in generator.blocks:
        if block not in stack:
            block.thread = None
            getattr(block, "threads", set()).clear()  # torch's own guards may have reset it by the next step


def _take_off(blocks: request.Stack) -> None:
    request.blocks.set(tuple(block for block in request.current() if block not in blocks))


def _forget(frame: FrameType, block: Block) -> None:
    with _lock:
        generator = _generators[frame]
        generator.blocks = tuple(other for other in generator.blocks if other is not block)
        if generator.blocks:
            return
        del _generators[frame]
    generator.until_it_yields.close()


_monitor = Monitor(PY_RESUME=_on_resume, PY_YIELD=_on_yield, PY_THROW=_on_resume)
