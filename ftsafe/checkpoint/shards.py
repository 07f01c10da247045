"""Tensors packed into shards in the order they come, and written by threads.

The caller's thread alone decides what goes into which shard, so the files do not depend on the worker count.
"""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, Self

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


class ShardWriter:
    """At most `workers` shards are in memory, counting the one being filled."""

    def __init__(self, folder: Path, options: ShardOptions, rank: int = 0) -> None:
        self._folder = folder
        self._options = options
        self._rank = rank
        self._threads = ThreadPoolExecutor(options.workers, thread_name_prefix="ftsafe-save")
        self._writes: list[Future[None]] = []
        self._writing: set[Future[None]] = set()
        self._shards: list[Shard] = []
        self._tensors: dict[str, Any] = {}
        self._nbytes = 0
        self._stored: dict[str, tuple[int, Any, Any]] = {}  # the shard's number, the dtype and the shape
        self.ties: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def add(self, name: str, tensor: Any, alias_of: str | None) -> None:
        """Store a tensor, unless what this writer stored as `alias_of` equals it in every byte."""
        tensor = tensor.cpu()  # here, so that the copy is ordered after the caller's stream
        if alias_of in self._stored and self._has_stored(alias_of, tensor):
            self.ties[name] = alias_of
            return
        if self._tensors and self._nbytes + tensor.nbytes > self._options.max_size:
            self._start_writing()
        self._tensors[name] = tensor
        self._stored[name] = len(self._shards), tensor.dtype, tensor.shape
        self._nbytes += tensor.nbytes
        if self._nbytes >= self._options.max_size:
            self._start_writing()

    def finish(self) -> list[Shard]:
        """Return the shards once all are written."""
        if self._tensors:
            self._start_writing()
        self._wait_until_fewer_than(1)
        return self._shards

    def _has_stored(self, name: str, tensor: Any) -> bool:
        number, dtype, shape = self._stored[name]
        if (dtype, shape) != (tensor.dtype, tensor.shape):
            return False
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
        self._writes.append(self._threads.submit(write_file, self._folder / shard.file, tensors, self._options.fsync))
        self._writing.add(self._writes[-1])
        self._wait_until_fewer_than(self._options.workers)

    def _wait_until_fewer_than(self, count: int) -> None:
        while len(self._writing) >= count:
            done, self._writing = wait(self._writing, return_when=FIRST_COMPLETED)
            for future in done:
                future.result()
