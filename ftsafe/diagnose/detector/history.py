"""The accesses to one thing, and which of them race.

A thing keeps each slot's last read, and the last change of each attribute. Three kinds of program that work are told
from races here:

- A store of the value that is there already changes nothing, and whoever makes it has no quarrel with the last change.
- An object that a request has found without being ordered after its birth came through a global or a cache. What its
  maker stored up to then was set-up.
- Two jobs that a pool happened to give to one worker race only over what any worker would have reached.

An access is recorded before it is compared, so of two that come at once, one sees the other.
"""

import threading
from collections.abc import Callable, Iterable
from enum import Enum
from itertools import count
from types import CellType, FrameType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

from ftsafe._code.resolver import UNKNOWN, own_attributes
from ftsafe._patching.side_table import SideTable
from ftsafe._process.fork import after_fork
from ftsafe._settings import flows
from ftsafe._sync import request
from ftsafe._sync.lock import Claim
from ftsafe._torch import watched
from ftsafe.diagnose.detector import clocks
from ftsafe.diagnose.detector.clocks import MOST_COUNTED, Actor, Channel, Place
from ftsafe.diagnose.detector.origins import is_importing, origin_of, outward, place_of, places

ANY = ""
"""In place of an attribute's name: a call, which reads whatever `Change.reaches_calls`."""
_EMPTY_CELL = CellType()
_MOST_SEEN = 20_000
_MOST_SEARCHED = 5_000


class Access(NamedTuple):
    slot: int
    time: int
    thread: str
    line: object
    is_job: bool
    stack: tuple[Place, ...]
    locks: tuple[object, ...]
    """Those of ftsafe's that it holds, and the calls that it is a part of."""
    settings: frozenset[object]
    """Those of which its request has a value of its own."""


class Change(NamedTuple):
    """What a write does, in a report's words and for the rules."""

    kind: str
    state: str
    through: str
    remedy: str
    reaches_calls: bool = True
    meets_reads: bool = True
    meets_writes: bool = True
    fills_a_gap: bool = False
    """As in `if x.y is None: x.y = ...`. Whoever comes later has looked, and found it done."""
    setting: object = None
    """What the shims know it by, if they keep it for each request that makes it."""
    outlasts_its_turn: bool = False
    """A model's method makes it. That keeps other calls of the method away, but a later call may count on it."""
    stored_at: tuple[Place, ...] = ()
    """The storing line, if it is a library's."""


class Conflict(NamedTuple):
    change: Change
    write: Access
    other: Access
    is_other_a_write: bool


class _Version(NamedTuple):
    value: object
    change: Change
    write: Access
    replaced_by: "dict[str, _Version]"
    """The first write to come after it."""


class Record:
    def __init__(self) -> None:
        self.birth: tuple[int, int] | None = None
        self.is_published = False
        self.confined_to: object = None
        self.reads: dict[str, dict[int, Access]] = {}
        self.versions: dict[str, _Version] = {}
        self.first_versions: dict[str, _Version] = {}
        self.stored: dict[str, dict[int, tuple[object, int]]] = {}
        """What each slot last stored, and since when. Apart from the versions, as two may store one value at once."""


class _State:
    def __init__(self) -> None:
        self.records = SideTable(Record)
        self.stamp = object()
        """Replaced at each recorded change, after which every read has to be looked at again."""
        self.requests = count(1)
        self.told: set[str] = set()


state = _State()
on_conflict: list[Callable[[Conflict], object]] = []
on_progress: list[Callable[[str, Any], object]] = []
"""These get "requests" and their number, or "watched" or "unwatched" and a name."""
explicit_blocks = SideTable(Channel)
"""By lock: what `exclusive`, `shared` and `device_lock` pass on."""


@after_fork
def forget() -> None:
    """In a forked child, whatever other threads did is over."""
    state.records, state.stamp, state.requests, state.told = SideTable(Record), object(), count(1), set()


def note(what: str, name: str) -> None:
    if name not in state.told:
        state.told.add(name)
        for listener in on_progress:
            listener(what, name)


def count_request() -> None:
    """An actor is a request once it calls a model or changes something, but for the first thread while it is alone."""
    actor = clocks.current()
    if not actor.is_counted and threading.active_count() > 1 and clocks.line().is_watched:
        actor.is_counted = True
        for listener in on_progress if (number := next(state.requests)) <= MOST_COUNTED else ():
            listener("requests", number)


def _is_watched() -> bool:
    if not (is_watched := clocks.line().is_watched):
        note("unwatched", "threads that C code started")
    return is_watched


def born(owner: object) -> None:
    actor, record = clocks.current(), state.records[owner]
    if record.birth is None:
        record.birth = actor.slot, actor.clock[actor.slot]
        actor.seen.pop(id(owner), None)  # it may have a dead object's id


def is_being_set_up(owner: object) -> bool:
    """Say whether anyone who comes after the owner's birth also comes after this moment."""
    actor, record = clocks.current(), state.records.get(owner)
    return record is not None and not record.is_published and record.birth == (actor.slot, actor.clock[actor.slot])


def has_changed(owner: object, name: str) -> bool:
    return name in state.records[owner].versions


def has_stored(owner: object, name: str) -> bool:
    return clocks.current().slot in state.records[owner].stored.get(name, ())


def is_new_read(owner: object, how: str) -> bool:
    """Say whether this read could show anything that the actor's last one of its kind did not."""
    seen, stamp = clocks.current().seen, state.stamp
    if (stamps := seen.get(id(owner))) is None:
        if len(seen) > _MOST_SEEN:
            seen.clear()
        stamps = seen[id(owner)] = {}
    elif stamps.get(how) is stamp:
        return False
    stamps[how] = stamp
    return True


def read(frame: FrameType, things: Iterable[tuple[object, str]]) -> None:
    if not _is_watched():
        return
    actor = clocks.current()
    access = _access(actor, frame, is_write=False)
    for owner, name in things:
        record = _touched(owner, actor)
        record.reads.setdefault(name, {})[actor.slot] = access
        if not record.versions:
            continue
        for changed, version in record.versions.copy().items() if name == ANY else [(name, record.versions.get(name))]:
            if version is None:
                continue
            change = version.change
            is_read = change.meets_reads and not change.fills_a_gap and (name != ANY or change.reaches_calls)
            if (
                is_read
                and not _agrees(actor, record.stored[changed], version)
                and _race(owner, frame, actor, access, version.write, change)
            ):
                _found(Conflict(change, version.write, access, False))


def write(frame: FrameType, owner: object, name: str, change: Change, new: Any = UNKNOWN, old: Any = UNKNOWN) -> None:
    if not _is_watched():
        return None
    count_request()
    is_kept = change.setting is not None and flows.are_followed()
    if is_kept and any(flow.keeps(change.setting) for flow in flows.flows_here()):
        return None
    actor = clocks.current()
    record, value = _touched(owner, actor), comparable(new)
    last = record.versions.get(name)
    if is_same(new, old) or (last is not None and value is not UNKNOWN and value == last.value):
        if last is not None:
            _note_store(actor, record, name, last.value)
        return None
    if is_importing(frame):
        return None
    _note_store(actor, record, name, value := object() if value is UNKNOWN else value)
    access = _access(actor, frame, is_write=True, has_turns=not change.outlasts_its_turn)
    if is_kept and flows.own_flow() is not None:
        access = access._replace(settings=access.settings | {change.setting})
    # Two writes that come at once find the same last one, so the second is compared with the first instead.
    first = (last.replaced_by if last else record.first_versions).setdefault(name, _Version(value, change, access, {}))
    if first.write is not access and first.value != value:
        last = first
    record.versions[name] = _Version(value, change, access, {})
    state.stamp = object()
    for kind in (name, ANY)[: 1 + change.reaches_calls] if change.meets_reads else ():
        for earlier in record.reads.get(kind, {}).copy().values():
            if _race(owner, frame, actor, access, earlier, change):
                return _found(Conflict(change, access, earlier, False))
    if (
        last
        and change.meets_writes
        and not change.fills_a_gap
        and last.change.meets_writes
        and _race(owner, frame, actor, access, last.write, change)
    ):
        _found(Conflict(change, access, last.write, True))
    return None


def is_same(new: object, old: object) -> bool:
    if new is UNKNOWN or old is UNKNOWN:
        return False
    if type(new) is type(old) is MethodType:
        return new == old
    return new is old or ((value := comparable(new)) is not UNKNOWN and value == comparable(old))


def comparable(value: Any, depth: int = 3) -> object:
    """Return a copy that keeps nothing alive, and whose `==` runs none of the program's code."""
    kind = type(value)
    if kind in (bool, int, float, str, bytes, NoneType) or issubclass(kind, Enum) or watched.is_constant(value):
        return value
    if kind in (list, tuple, dict) and depth and len(value) < 100:
        parts = tuple(comparable(part, depth - 1) for part in list(value.items() if kind is dict else value))
        return UNKNOWN if any(part is UNKNOWN for part in parts) else parts
    return UNKNOWN


def open_claims() -> list[Claim]:
    return [block for block in request.blocks.get() if block.is_open and isinstance(block, Claim)]


def _access(actor: Actor, frame: FrameType, *, is_write: bool, has_turns: bool = True) -> Access:
    claims = open_claims()
    for claim in claims:
        if claim.is_explicit:  # `async with` is granted after `acquire` has returned
            actor.acquire(explicit_blocks[claim.lock])
    held = [
        claim.lock for claim in claims if not (is_write and claim.mode.is_read) and (has_turns or claim.is_explicit)
    ]
    locks = (*held, *(claim.what for claim in claims if not (claim.is_explicit or (is_write and has_turns))))
    stack = places(frame, actor.started_at) or (place_of(frame),)
    own = frozenset(key for flow in flows.flows_here() for key in flow.at_the_end.copy())
    return Access(actor.slot, actor.clock[actor.slot], actor.thread, clocks.line().key, actor.is_job, stack, locks, own)


def _touched(owner: object, actor: Actor) -> Record:
    record = state.records[owner]
    if record.birth is not None and not record.is_published and not actor.knows(*record.birth):
        record.versions, record.first_versions, record.is_published = {}, {}, True
    return record


def _note_store(actor: Actor, record: Record, name: str, value: object) -> None:
    stored = record.stored.setdefault(name, {})
    if stored.get(actor.slot, [UNKNOWN])[0] != value:
        stored[actor.slot] = value, actor.clock[actor.slot]


def _agrees(actor: Actor, stored: dict[int, tuple[object, int]], version: _Version) -> bool:
    return any(value == version.value and actor.knows(slot, time) for slot, (value, time) in stored.copy().items())


def _race(owner: object, frame: FrameType, actor: Actor, now: Access, earlier: Access, change: Change) -> bool:
    if change.setting in now.settings and change.setting in earlier.settings:
        return False
    if actor.knows(earlier.slot, earlier.time) or any(lock in earlier.locks for lock in now.locks):
        return False
    if now.line is not earlier.line:
        return True
    record = state.records[owner]
    if not (now.is_job and earlier.is_job) or record.confined_to is now.line:
        return False
    if isinstance(owner, type | ModuleType) or _any_worker_reaches(owner, frame):
        return True
    record.confined_to = now.line
    return False


def _any_worker_reaches(owner: object, frame: FrameType) -> bool:
    """Say whether the job gets `owner` from a global or an argument, by attributes alone.

    What it takes from a `threading.local`, a container or a function may be the worker's own.
    """
    frames = [each for each in outward(frame) if origin_of(each) == "user"]
    pending = [each.f_globals.get(name) for each in frames for name in each.f_code.co_names]
    names = {name for each in frames for name in each.f_code.co_names}
    for job in frames[-1:]:
        code = job.f_code
        given = *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars
        pending += map(job.f_locals.get, given)
    seen: set[int] = set()
    for each in pending:
        if each is owner:
            return True
        if id(each) in seen or len(seen) > _MOST_SEARCHED or issubclass(type(each), threading.local):
            continue
        seen.add(id(each))
        inside = own_attributes(each)
        if issubclass(type(each), ModuleType | type):
            pending += map(inside.get, names)
        elif type(each) is FunctionType:
            pending += [cell.cell_contents for cell in each.__closure__ or () if cell != _EMPTY_CELL]
        else:  # Starlette keeps an app's state in a dict of its own
            tables = [inside, *(inside.get(name) for name in (watched.CHILDREN, "_state"))]
            pending += [value for table in tables if isinstance(table, dict) for value in list(table.values())]
    return False


def _found(conflict: Conflict) -> None:
    for listener in on_conflict:
        listener(conflict)
