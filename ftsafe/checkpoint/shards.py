"""Tensors packed into shards in the order they come, and written by threads.

The caller's thread alone decides what goes into which shard, so the files do not depend on the worker count.
"""

from collections.abc import Hashable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple, Self

from ftsafe._process.interrupts import pass_on_interruption
from ftsafe.checkpoint.aliases import identity_of
from ftsafe.checkpoint.file_format import chunks_in_file, chunks_of, write_file


class Shard(NamedTuple):
    file: str
    """Its name in the staging folder. The final name has to wait until all shards are counted."""
    names: tuple[str, ...]
    nbytes: int


class ShardOptions(NamedTuple):
    max_size: int
    workers: int
    fsync: bool


class _Stored(NamedTuple):
    shard: int
    form: tuple[Any, Any]
    """The dtype and the shape."""
    identity: Hashable


class ShardWriter:
    """At most `workers` shards are in memory, counting the one being filled."""

    def __init__(self, folder: Path, options: ShardOptions, restored: frozenset[str], rank: int = 0) -> None:
        self._folder = folder
        self._options = options
        self._rank = rank
        self._restored = restored
        self._threads: list[Thread] = []
        self._writes: list[Future[None]] = []
        self._writing: set[Future[None]] = set()
        self._shards: list[Shard] = []
        self._tensors: dict[str, Any] = {}
        self._nbytes = 0
        self._stored: dict[str, _Stored] = {}
        self.ties: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for write in self._writing:
            write.cancel()
        for thread in self._threads:
            thread.join()

    def add(self, name: str, tensor: Any, alias_of: str | None) -> None:
        """Store a tensor. It is tied if `alias_of` equals it in every byte, and then left out if it is `restored`."""
        tensor = tensor.cpu()  # here, so that the copy is ordered after the caller's stream
        if alias_of in self._stored and self._has_stored(alias_of, tensor):
            self.ties[name] = alias_of
            if name in self._restored:
                return
        if self._tensors and self._nbytes + tensor.nbytes > self._options.max_size:
            self._start_writing()
            self._wait_until_fewer_than(self._options.workers)
        self._tensors[name] = tensor
        self._stored[name] = _Stored(len(self._shards), (tensor.dtype, tensor.shape), identity_of(tensor))
        self._nbytes += tensor.nbytes
        if self._nbytes >= self._options.max_size:
            self._start_writing()
            self._wait_until_fewer_than(self._options.workers)

    def start_last_shard(self) -> None:
        if self._tensors:
            self._start_writing()

    def finish(self) -> list[Shard]:
        """Return the shards once all are written."""
        self.start_last_shard()
        self._wait_until_fewer_than(1)
        return self._shards

    def _has_stored(self, name: str, tensor: Any) -> bool:
        number, form, identity = self._stored[name]
        if form != (tensor.dtype, tensor.shape):
            return False
        if identity == identity_of(tensor):  # never in a stream, whose tensors are copies
            return True
        if name in self._tensors:
            stored = chunks_of(self._tensors[name])
        else:
            self._writes[number].result()
            stored = chunks_in_file(self._folder / self._shards[number].file, name)
        return all(old == new for old, new in zip(stored, chunks_of(tensor), strict=True))

    def _start_writing(self) -> None:
        shard = Shard(f"{self._rank}-{len(self._shards)}.part", tuple(self._tensors), self._nbytes)
        self._shards.append(shard)
        tensors, self._tensors, self._nbytes = self._tensors, {}, 0
        write: Future[None] = Future()
        self._writes.append(write)
        self._writing.add(write)
        arguments = write, self._folder / shard.file, tensors, self._options.fsync
        # Not an executor's: those take no work once the main thread has ended.
        thread = Thread(target=_write, args=arguments, name="ftsafe-save")
        try:
            thread.start()
        except RuntimeError as error:  # there are no more threads to be had, as at exit on some Pythons
            pass_on_interruption(error)
            _write(*arguments)
        else:
            self._threads.append(thread)

    def _wait_until_fewer_than(self, count: int) -> None:
        while len(self._writing) >= count:
            done, self._writing = wait(self._writing, return_when=FIRST_COMPLETED)
            for future in done:
                future.result()


def _write(write: Future[None], path: Path, tensors: dict[str, Any], fsync: bool) -> None:
    if write.set_running_or_notify_cancel():
        try:
            write_file(path, tensors, fsync)
        except BaseException as error:
            write.set_exception(error)
            pass_on_interruption(error)
        else:
            write.set_result(None)
