"""`ftsafe.save_sharded`."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ftsafe._sizes import parse_count, parse_size
from ftsafe.checkpoint.other_saves import Saving, staging_in
from ftsafe.checkpoint.shards import ShardOptions, ShardWriter
from ftsafe.checkpoint.source import Source
from ftsafe.checkpoint.staging import config_folder_in, publish

_MOST_WORKERS_BY_DEFAULT = 4  # each may hold a shard in memory


def save_sharded(
    tensors: torch.nn.Module | Mapping[str, Any] | Iterable[tuple[str, Any]],
    folder: str | os.PathLike[str],
    max_shard_size: int | str = "5GB",
    workers: int | None = None,
    group: Any = None,
    *,
    fsync: bool = True,
) -> Path:
    """Write safetensors shards and their index to `folder`, in parallel, and return the path of the index.

    `tensors` is a model, a state dict or a lazy stream of `(name, tensor)`. They fill the shards in order, and one that
    is larger than a shard gets its own. A model's config is written too, and the ties that it declares are stored once.
    `workers` shards are written at once: by default one for each core, up to four. With a process `group`, every rank
    calls this and writes its share. `fsync=False` does not wait for the disk, so a power cut may lose both checkpoints.
    A duplicate name, a meta, sparse or freed tensor, a wrapper subclass, an empty input, a tensor that changes during
    the save and one on which the ranks disagree raise an error.
    """
    parse = partial(_parse, folder, max_shard_size, workers, fsync)
    if group is None:
        return _save_alone(tensors, *parse())
    from ftsafe.checkpoint.ranks import save_on_ranks

    return save_on_ranks(tensors, parse, group)


def _parse(folder: Any, max_shard_size: Any, workers: Any, fsync: Any) -> tuple[Path, ShardOptions]:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, not {folder!r}")
    if workers is None:
        workers = min(os.cpu_count() or 1, _MOST_WORKERS_BY_DEFAULT)
    options = ShardOptions(parse_size(max_shard_size, "max_shard_size"), parse_count(workers, "workers"), bool(fsync))
    return Path(folder).expanduser().absolute(), options


def _save_alone(tensors: Any, folder: Path, options: ShardOptions) -> Path:
    source = Source(tensors, on_ranks=False)
    with Saving(folder), staging_in(folder) as staging, ShardWriter(staging, options, source.restored) as writer:
        if source.model:
            source.model.write_config(config_folder_in(staging))
        for name, tensor, alias_of in source.entries:
            writer.add(name, tensor, alias_of)
            del tensor  # before the stream makes the next
        shards = writer.finish()
        source.check_unchanged()
        return publish(staging, source.stem, shards, writer.ties, options.fsync)
