"""How a new checkpoint takes an old one's place, so that the folder holds a whole one at every instant.

Shards are written to a hidden folder inside the target. Replacing the index is the one step that switches readers
over. But new shards usually want the names that the old index still points to, so then the switch has two parts:

1. The shards get interim names, and an index of those replaces the old one.
2. The old shards, now unused, are replaced by hard links to the new, and the final index replaces the interim one.

A lone shard is `model.safetensors`, which loaders prefer to any index. It comes or goes in one step as well.
"""

import json
import os
import re
import shutil
import warnings
from pathlib import Path

from ftsafe._errors import FtsafeWarning
from ftsafe.checkpoint.other_saves import serial_of, switching_alone
from ftsafe.checkpoint.shards import Shard

INDEX = "model.safetensors.index.json"
_LONE_SHARD = "model.safetensors"
_SHARD_NAME = re.compile(r"model(-\d{5,}-of-\d{5,})?(\.ftsafe-[0-9a-f]{12})?\.safetensors")


def publish(staging: Path, shards: list[Shard], ties: dict[str, str], fsync: bool) -> None:
    """Make the shards in `staging` the checkpoint of its parent folder."""
    if not shards:
        raise ValueError("there are no tensors to save")
    if ties:  # before the switch, so that a program that turns warnings into errors keeps its old checkpoint
        warnings.warn(
            f"save_sharded stores a tied weight once, so these names are only in the index's tied_weights: "
            f"{', '.join(f'{name!r} (as {first!r})' for name, first in ties.items())}. from_pretrained restores only "
            "the ties that the model's class and config declare. Leave those out, and pass a clone() of any other",
            FtsafeWarning,
            stacklevel=4,
        )
    folder, count = staging.parent, len(shards)
    names = [f"model-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)] if count > 1 else [_LONE_SHARD]
    # Everything that needs disk space comes before the first switch.
    final = _Switch(staging, "final", dict(zip(names, shards, strict=True)), ties, fsync)
    with switching_alone(staging):
        if any(os.path.lexists(folder / name) for name in names):
            suffix = f".ftsafe-{serial_of(staging)}.safetensors"
            twins = {name.replace(".safetensors", suffix): _twin(staging, part) for name, part in final.shards.items()}
            _Switch(staging, "interim", twins, ties, fsync).throw()
        final.throw()
        # The lone shard first: until it has gone, loaders read it rather than the index.
        for stale in sorted(os.listdir(folder), key=lambda name: name != _LONE_SHARD):
            if _SHARD_NAME.fullmatch(stale) and stale not in final.shards:
                (folder / stale).unlink(missing_ok=True)


class _Switch:
    """Shards and their index, ready to move into a folder whose present index uses none of their names."""

    def __init__(self, staging: Path, label: str, shards: dict[str, Shard], ties: dict[str, str], fsync: bool) -> None:
        self.shards = shards
        self._staging = staging
        self._index = staging / f"{label}.index"
        self._fsync = fsync
        metadata: dict[str, object] = {"total_size": sum(shard.nbytes for shard in shards.values())}
        if ties:
            metadata["tied_weights"] = ties
        weight_map = {name: file for file, shard in shards.items() for name in shard.names}
        index = {"metadata": metadata, "weight_map": weight_map}
        self._index.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    def throw(self) -> None:
        folder = self._staging.parent
        added = [folder / name for name in self.shards if not os.path.lexists(folder / name)]
        try:
            self._flush(self._index, *(self._staging / shard.file for shard in self.shards.values()))
            for name, shard in self.shards.items():
                os.replace(self._staging / shard.file, folder / name)
            self._flush(folder)
            os.replace(self._index, folder / INDEX)
        except BaseException:
            if self._index.exists():  # else Ctrl-C came just after the switch, and the shards are in use
                for path in added:
                    path.unlink(missing_ok=True)
            raise
        self._flush(folder)

    def _flush(self, *paths: Path) -> None:
        for path in paths if self._fsync else ():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _twin(staging: Path, shard: Shard) -> Shard:
    twin = shard._replace(file=f"{shard.file}.twin")
    try:
        os.link(staging / shard.file, staging / twin.file)
    except OSError:  # a file system without hard links
        shutil.copyfile(staging / shard.file, staging / twin.file)
    return twin
