"""What the code that makes a setting shows of its intent: a context manager's entry, a restore, a lock of its own."""

import dis
import sys
from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from itertools import islice
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from ftsafe._code.held import held_by_callers, is_exclusive
from ftsafe._code.resolver import class_attribute
from ftsafe._libraries import is_from_a_library
from ftsafe._overrides.staged import others_may_run
from ftsafe._process.monitoring import Monitor, frame_of
from ftsafe._settings.flows import Block, lock
from ftsafe._sync.claims import Claim
from ftsafe._sync.generators import POOLS, follow_generator
from ftsafe._sync.request import current

MakeBlock = Callable[[], AbstractContextManager[object]]

_OWN = ("ftsafe._", "ftsafe.shims")
_SERVERS = (*_OWN, *POOLS, "fastapi.", "litestar.", "aiohttp.", "quart.", "gradio.", "asyncio.")
_ENDS = {"__enter__": "__exit__", "__aenter__": "__aexit__"}
_DEEPEST = 4
"""How many frames may lie between a context manager and the setter, as `set_seed` does."""


class Spelling(NamedTuple):
    """The names by which code reads a setting and sets it."""

    name: str
    getters: Set[str]
    setters: Set[str] = frozenset()
    """Here "[]=" stands for a store or deletion of an item."""
    holder: str = ""
    """A name that both need as well."""


class Access(NamedTuple):
    """How to read all of a setting, in a form that can be compared, and how to put that in place."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


def callers() -> Iterator[FrameType]:
    """Yield the frames that are not ftsafe's, nor contextlib's on its behalf."""
    frame: FrameType | None = sys._getframe(1)
    is_own = True
    while frame is not None:
        home = str(frame.f_globals.get("__name__"))
        is_own = (
            home.startswith(_OWN) or frame.f_code.co_filename == "<ftsafe route>" or (is_own and home == "contextlib")
        )
        if not is_own:
            yield frame
        frame = frame.f_back


def is_being_built(kind: type) -> bool:
    """Say whether the constructor of a `kind` is running. What that sets is a default, and no request's wish."""
    constructors = (each for each in callers() if each.f_code.co_name in ("__init__", "__setstate__"))
    selves = (each.f_locals.get(each.f_code.co_varnames[0]) for each in constructors if each.f_code.co_argcount)
    return any(issubclass(type(each), kind) for each in selves)


def is_by_a_library(but_for: Set[str] = frozenset()) -> bool:
    for frame in callers():
        if (name := frame.f_code.co_name) != "__setattr__" and name not in but_for:
            return is_from_a_library(frame.f_globals.get("__name__"))
    return False


def is_ordered_by_the_program() -> bool:
    """Say whether the caller holds a lock of the program's own, or is inside `exclusive`."""
    claims = (block for block in current() if isinstance(block, Claim))
    return any(claim.is_explicit and not claim.mode.is_read for claim in claims) or any(
        map(is_exclusive, held_by_callers())
    )


def may_be_a_restore(spelling: Spelling) -> bool:
    """Say whether the code that is making the setting also reads it."""
    frames = (each for each in islice(callers(), _DEEPEST) if not is_from_a_library(each.f_globals.get("__name__")))
    return any(not spelling.getters.isdisjoint(_names(frame.f_code).loaded) for frame in islice(frames, 1))


class _Names(NamedTuple):
    loaded: frozenset[str]
    after_a_yield: frozenset[str]
    anywhere: frozenset[str]


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> _Names:
    steps = list(dis.get_instructions(code))
    first = next((at for at, step in enumerate(steps) if step.opname == "YIELD_VALUE"), len(steps))
    loads = [step for step in steps if step.opname.startswith("LOAD_") and "FAST" not in step.opname]
    return _Names(*(frozenset(map(_name_at, part)) for part in (loads, steps[first:], steps)))


def _name_at(step: dis.Instruction) -> str:
    return (
        "[]=" if step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") else step.argval if type(step.argval) is str else ""
    )


def _with_helpers(names: Set[str], namespace: dict[str, Any]) -> set[str]:
    helpers = (function for name in names if type(function := namespace.get(name)) is FunctionType)
    return {*names, *(name for function in helpers for name in _names(function.__code__).anywhere)}


class _Entry(NamedTuple):
    """One entry of a context manager, with a block for each setting."""

    frame: FrameType
    blocks: list[Block]
    saved: list[tuple[Access, Any]]


_entries: dict[object, list[_Entry]] = {}
"""By a generator's frame, or by a manager's id."""


def open_block_if_entering(spelling: Spelling, access: Access | None, make_own: MakeBlock = nullcontext) -> None:
    """A context manager that reads a process-wide setting, sets it on entry and sets it again on exit, is a block.

    With one flow of work there is nobody to hide it from, so then it stays stock's. `make_own` is for state that has a
    kind of block already. With `access`, a value that the exit does not restore after all is passed outwards.
    """
    for frame in islice(callers(), _DEEPEST):
        if (found := _manager_of(frame, spelling)) is not None:
            if others_may_run() and _is_entered_by_the_program(frame) and _monitor.is_available():
                _open(frame, *found, spelling.name, access, make_own)
            return


def _is_entered_by_the_program(entry: FrameType) -> bool:
    """A server enters a lifespan or a dependency for the sake of other code. The libraries' own blocks have shims."""
    frame = entry.f_back
    while frame is not None and (frame.f_code.co_name in _ENDS or frame.f_globals.get("__name__") == "contextlib"):
        frame = frame.f_back
    is_by_a_server = frame is None or str(frame.f_globals.get("__name__")).startswith(_SERVERS)
    return not (is_by_a_server or is_from_a_library(entry.f_globals.get("__name__")))


def _manager_of(frame: FrameType, spelling: Spelling) -> tuple[object, CodeType] | None:
    """Return what stands for the context manager that `frame` is entering, and the code that ends it."""
    code, namespace, key = frame.f_code, frame.f_globals, object()
    if code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR) and frame.f_back and frame.f_back.f_code.co_name in _ENDS:
        key, end, read, restored = frame, code, _names(code).loaded, _names(code).after_a_yield
    elif code.co_name in _ENDS and code.co_argcount:
        manager = frame.f_locals.get(code.co_varnames[0])
        made, left = (class_attribute(type(manager), name) for name in ("__init__", _ENDS[code.co_name]))
        if type(left) is not FunctionType:
            return None
        key, end, restored = id(manager), left.__code__, _names(left.__code__).anywhere
        read = _names(code).loaded | (_names(made.__code__).loaded if type(made) is FunctionType else frozenset())
    else:
        return None
    sides = (spelling.getters, _with_helpers(read, namespace)), (spelling.setters, _with_helpers(restored, namespace))
    is_a_block = all(not names.isdisjoint(found) and spelling.holder in {"", *found} for names, found in sides)
    return (key, end) if is_a_block else None


def _open(
    frame: FrameType, key: object, end: CodeType, setting: str, access: Access | None, make_own: MakeBlock
) -> None:
    _monitor.watch(end, "PY_RETURN")
    _monitor.watch_everywhere("PY_UNWIND")  # this one cannot be had for one function
    with lock:
        entries = _entries.setdefault(key, [])
        if (entry := next((each for each in entries if each.frame is frame), None)) is None:
            entries.append(entry := _Entry(frame, [], []))
    if not any(block.keeps(setting) for block in entry.blocks):
        entry.saved.extend([(access, access.read())] if access else ())
        entry.blocks.append(block := Block(frozenset([setting])))
        block.begin_here()
        follow_generator(block, frame)
        block.on_close((own := ExitStack()).close)
        own.enter_context(make_own())


def _on_end(code: CodeType, offset: int, outcome: object) -> None:
    """The restore has run inside the block too, so it leaves nothing behind."""
    if not _entries:
        return
    if (frame := frame_of(code)) in _entries:
        _leave(frame)
    elif code.co_argcount and (code.co_name in _ENDS or code.co_name in _ENDS.values()):
        _leave(id(frame.f_locals.get(code.co_varnames[0])), frame if code.co_name in _ENDS else None)


def _leave(key: object, failed_entry: FrameType | None = None) -> None:
    here = current()
    with lock:
        entries = _entries.get(key, [])
        own = [each for each in entries if any(block in here for block in each.blocks)]  # it may serve several threads
        found = [each for each in own or entries if failed_entry in (None, each.frame)][-1:]
        entries[:] = [each for each in entries if each not in found]
        if not entries:
            _entries.pop(key, None)
    for entry in found:
        left = [(access, before, access.read()) for access, before in entry.saved if entry in own]
        for block in reversed(entry.blocks):
            block.end()
        for access, before, value in left:
            if value != before and access.read() == before:  # or another request has set or used it meanwhile
                access.write(value)


_monitor = Monitor(PY_RETURN=_on_end, PY_UNWIND=_on_end)
