"""A turn orders the work that is queued on a GPU, as well as the calls that queue it.

A claim ends when Python returns, while its kernels may be yet to run. So it leaves a mark: what it had, on which
streams, and an event for each. A later claim has its own streams wait for the marks that it conflicts with. The host
never waits.

The default stream needs no event until somebody on another stream asks, and no marks are kept at all until some claim
is made on another stream. Nothing is recorded or awaited inside a capture, where it would become a part of the graph.
"""

from collections.abc import Iterable, Iterator, Set
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.nn import Module

from ftsafe._models.contents import Sort, attributes_in, items_of, sort_of
from ftsafe._models.history import reference_to
from ftsafe._process.fork import LeafLock
from ftsafe._sync.modes import Access
from ftsafe._torch.cuda import record_current_stream, side_streams, started

Streams = tuple[tuple[Any, Any], ...]
"""The current streams that are not a device's default one, each with its backend."""
_MOST_ITEMS = 4096


class _Mark:
    """What the claims on one object have done on one set of streams. A newer event stands for the older ones too."""

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self.reads: Any = None
        self.writes: Set[object] = frozenset()
        self.after_use: dict[Any, Any] = {}
        self.after_write: dict[Any, Any] = {}
        """By device. One that is missing had its default stream."""
        self.written_at = self.has_seen = 0


_marks: dict[int, dict[Streams, _Mark]] = {}
"""By the id of the object."""
_owners: dict[int, object] = {}
_clock = count(1)
_lock = LeafLock()


class _State:
    is_on = False
    last_write = 0


_before_any = _Mark(())
"""Stands for all that happened before marks were kept."""


def begin(target: object, mode: Any) -> Streams:
    """Call once a claim has been granted, if `may_have_streams`. Give the result to `end`."""
    if (streams := side_streams()) is None or not (streams or _State.is_on):
        return ()
    with _lock:
        if not _State.is_on:
            _State.is_on, _before_any.written_at, _State.last_write = True, *[next(_clock)] * 2
        own, stamp = _mark_for(target, streams), _State.last_write
        if mode.only_reads() and own.has_seen >= stamp:
            return streams
        others = [mark for marks in list(_marks.values()) for mark in marks.values() if mark.streams != streams]
        others += [_before_any] * (own.has_seen < _before_any.written_at)
    mode.complete()
    for mark in others:
        if mark.reads is not None and mode.writes:
            mark.reads.complete()
        if mark.reads is not None and not mode.writes.isdisjoint(mark.reads.reads):
            _wait(streams, mark.streams, mark.after_use.copy())
        elif mark is _before_any or (mark.written_at > own.has_seen and not mark.writes.isdisjoint(mode.reads)):
            _wait(streams, mark.streams, mark.after_write)
    own.has_seen = stamp
    return streams


def _wait(own: Streams, theirs: Streams, events: dict[Any, Any]) -> None:
    mine = {stream.device: stream for _, stream in own}
    for backend, stream in theirs:
        waiter = mine.get(stream.device) or backend.default_stream(stream.device)
        if (event := events.get(stream.device)) is not None and waiter != stream:
            waiter.wait_event(event)
    for backend, stream in own:
        if all(stream.device != other.device for _, other in theirs):
            if (event := events.get(stream.device)) is None:
                event = events[stream.device] = backend.default_stream(stream.device).record_event()
            stream.wait_event(event)


def end(target: object, mode: Any, at_first: Streams) -> None:
    """Call just before the claim is released."""
    if (streams := side_streams()) is None or not (_State.is_on or streams):
        return
    if not _State.is_on:  # a block has moved to another stream meanwhile
        begin(target, mode)
    mode.complete()
    for each in {streams, at_first}:
        with _lock:  # so that of two threads on one stream, the later event is the one that stays
            mark = _mark_for(target, each)
            mark.after_use = {stream.device: stream.record_event() for _, stream in each}
            # A mode that writes may refer to its modules, which must not be kept alive.
            mark.reads = Access(mode.reads) if mode.writes else mode
            if mode.writes:
                kept = (key for key in mark.writes if key in mode.reads)
                mark.writes, mark.after_write = {*mode.writes, *kept}, mark.after_use.copy()
                mark.written_at = _State.last_write = next(_clock)


def _mark_for(target: object, streams: Streams) -> _Mark:
    if (key := id(target)) not in _marks:
        _marks[key], _owners[key] = {}, reference_to(target, partial(_forget, _marks, _owners, key))
    return _marks[key].get(streams) or _marks[key].setdefault(streams, _Mark(streams))


def _forget(marks: dict[int, Any], owners: dict[int, object], key: int, _: object) -> None:
    marks.pop(key, None)
    owners.pop(key, None)


def keep_memory_of(holders: Iterable[Any]) -> None:
    """Call after `begin`, with what the claim may change.

    The allocator hands a freed block straight back to the stream that allocated it. Told that the writer's stream uses
    it, it first waits for that, which comes after every earlier reader.
    """
    if _State.is_on and side_streams() is not None:
        backends = started()
        for tensor in _tensors_in(holders):
            record_current_stream(tensor, backends)


def _tensors_in(holders: Iterable[Any]) -> Iterator[Any]:
    """Not in other modules, which are holders themselves if they may change."""
    pending = list(holders)
    seen = set(map(id, pending))
    for value in pending:
        if issubclass(type(value), torch.Tensor):
            yield value
            continue
        held = (
            [item for _, item in attributes_in(value)] if not isinstance(value, Module) else list(vars(value).values())
        )
        held += items_of(value, _MOST_ITEMS) if sort_of(type(value)) is Sort.CONTAINER else ()
        for item in held:
            if id(item) not in seen and sort_of(type(item)) in (Sort.MEMORY, Sort.HELPER, Sort.CONTAINER):
                seen.add(id(item))
                pending.append(item)
