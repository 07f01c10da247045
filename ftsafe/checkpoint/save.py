"""`ftsafe.save_sharded`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ftsafe._sizes import parse_count, parse_size
from ftsafe.checkpoint.other_saves import staging_in
from ftsafe.checkpoint.shards import ShardOptions, ShardWriter
from ftsafe.checkpoint.source import entries_of
from ftsafe.checkpoint.staging import INDEX, publish

_MOST_WORKERS_BY_DEFAULT = 4  # each may hold a shard in memory


def save_sharded(
    tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
    folder: str | os.PathLike[str],
    max_shard_size: int | str = "5GB",
    workers: int | None = None,
    group: Any = None,
    *,
    fsync: bool = False,
) -> Path:
    """Write safetensors shards and their index to `folder`, in parallel, and return the path of the index.

    `tensors` is a state dict or a lazy stream of `(name, tensor)`. They fill the shards in order, and one that is
    larger than a shard gets its own. `workers` shards are written at once: by default one for each core, up to four.
    With a process `group`, every rank calls this and writes its share. `fsync=True` waits for the disk. A duplicate
    name, a meta, sparse or freed tensor, a wrapper subclass and an empty input raise an error.
    """
    if workers is None:
        workers = min(os.cpu_count() or 1, _MOST_WORKERS_BY_DEFAULT)
    options = ShardOptions(parse_size(max_shard_size, "max_shard_size"), parse_count(workers, "workers"), fsync)
    target = Path(folder).expanduser().absolute()
    if group is None:
        _save_alone(tensors, target, options)
    else:
        from ftsafe.checkpoint.ranks import save_on_ranks

        save_on_ranks(tensors, target, options, group)
    return target / INDEX


def _save_alone(tensors: Any, folder: Path, options: ShardOptions) -> None:
    with staging_in(folder) as staging, ShardWriter(staging, options) as writer:
        for name, tensor, alias_of in entries_of(tensors, on_ranks=False):
            writer.add(name, tensor, alias_of)
            del tensor  # before the stream makes the next
        publish(staging, writer.finish(), writer.ties, options.fsync)
