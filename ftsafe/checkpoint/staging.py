"""How a new checkpoint takes an old one's place, so that the folder holds a whole one at every instant.

Everything is written to a hidden folder inside the target, and flushed. It then moves in by steps. The renames of one
step may reach the disk in any order, so the folder is flushed after each, and no step touches a file that is in use.

Replacing the index is the step that switches readers over. But new shards usually want the names that the old index
still points to, so then the switch has two parts:

1. The shards get interim names, and an index of those replaces the old one.
2. The old shards, now unused, are replaced by hard links to the new, and the final index replaces the interim one.

A lone shard is `model.safetensors`, which loaders prefer to any index. It comes or goes in one step as well.

A config that changes has to switch together with the weights. transformers lets a config name its own index, so the
new one goes in first, pinned to the interim shards, and is unpinned last. If a save is killed in between, the next
unpins it.
"""

import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

from ftsafe._process.interrupts import pass_on_interruption
from ftsafe.checkpoint import disk
from ftsafe.checkpoint.other_saves import serial_of, switching_alone
from ftsafe.checkpoint.shards import Shard

STEM = "model"
"""How the names of a checkpoint's files begin, unless it is a diffusers model's."""
_CONFIG = "config.json"
_CONFIG_FOLDER = "config"
_PIN = "transformers_weights"
_INTERIM = r"\.ftsafe-[0-9a-f]{12}"

_Step = dict[str, Path | None]
"""The staged file that takes each name in the folder, or None where the name is removed."""


def index_name(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


def config_folder_in(staging: Path) -> Path:
    """Make the place for the files that go in beside the weights."""
    (staging / _CONFIG_FOLDER).mkdir()
    return staging / _CONFIG_FOLDER


def publish(staging: Path, stem: str, shards: list[Shard], ties: dict[str, str], fsync: bool) -> Path:
    """Make the shards in `staging` the checkpoint of its parent folder, and return the index."""
    if not shards:
        raise ValueError("there are no tensors to save")
    folder = staging.parent
    if fsync:
        disk.flush_path_to(folder)
    with switching_alone(staging):
        # Everything that needs disk space comes before the first step.
        steps = _Switch(staging, stem, ties, fsync).steps_to(shards)
        try:
            for step in filter(None, steps):
                _take(step, folder, fsync)
        except BaseException:
            # The first step only adds files, and the second puts them to use. Ctrl-C may have come just after that.
            if all(staged and staged.exists() for staged in steps[1].values()):
                for name in steps[0]:
                    (folder / name).unlink(missing_ok=True)
            raise
    return folder / index_name(stem)


def _take(step: _Step, folder: Path, fsync: bool) -> None:
    for name, staged in step.items():
        if staged:
            os.replace(staged, folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
    if fsync:
        disk.flush_folder(folder)


class _Switch:
    """Works out the steps, and stages the files that they need."""

    def __init__(self, staging: Path, stem: str, ties: dict[str, str], fsync: bool) -> None:
        self._staging, self._folder = staging, staging.parent
        self._stem = stem
        self._ties = ties
        self._fsync = fsync
        self._present = os.listdir(self._folder)

    def steps_to(self, shards: list[Shard]) -> list[_Step]:
        stem, count, lone = self._stem, len(shards), f"{self._stem}.safetensors"
        names = [f"{stem}-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)] if count > 1 else [lone]
        final = dict(zip(names, shards, strict=True))
        configs = self._configs()
        pins = stem == STEM and _CONFIG in configs and _CONFIG in self._present and self._differs(configs[_CONFIG])

        steps = []
        if pins or any(os.path.lexists(self._folder / name) for name in names):
            steps = self._interim_steps(final, configs[_CONFIG] if pins else None)
        ours = rf"{stem}((-\d{{5,}}-of-\d{{5,}})?({_INTERIM})?\.safetensors|{_INTERIM}\.safetensors\.index\.json)"
        stale = {name for name in self._present if re.fullmatch(ours, name)}.union(*steps[:1]) - final.keys()
        return [
            *steps,
            self._moving(final),
            {index_name(stem): self._index_of(final)},
            dict.fromkeys(stale & {lone}),  # until it has gone, loaders read it rather than the index
            dict(configs),
            dict.fromkeys(sorted(stale - {lone})),
        ]

    def _interim_steps(self, final: dict[str, Shard], config_to_pin: Path | None) -> list[_Step]:
        mark = f".ftsafe-{serial_of(self._staging)}"
        copies = {name.replace(".safetensors", f"{mark}.safetensors"): self._copy(final[name]) for name in final}
        steps: list[_Step] = [self._moving(copies), {index_name(self._stem): self._index_of(copies)}]
        if config_to_pin:
            index = index_name(self._stem + mark)
            steps[0][index] = self._index_of(copies)
            steps.insert(1, {_CONFIG: self._staged_json(json.loads(config_to_pin.read_bytes()) | {_PIN: index})})
        return steps

    def _configs(self) -> dict[str, Path]:
        configs = {path.name: self._flushed(path) for path in sorted(self._staging.glob(f"{_CONFIG_FOLDER}/*"))}
        pinned = [name for name in self._present if re.fullmatch(rf"{self._stem}{_INTERIM}\..*\.json", name)]
        if pinned and _CONFIG in self._present and _CONFIG not in configs:
            config = json.loads((self._folder / _CONFIG).read_bytes())
            if config.pop(_PIN, None) in pinned:
                configs[_CONFIG] = self._staged_json(config)
        return configs

    def _differs(self, config: Path) -> bool:
        return (self._folder / _CONFIG).read_bytes() != config.read_bytes()

    def _moving(self, shards: dict[str, Shard]) -> _Step:
        return {name: self._staging / shard.file for name, shard in shards.items()}

    def _index_of(self, shards: dict[str, Shard]) -> Path:
        metadata: dict[str, object] = {"total_size": sum(shard.nbytes for shard in shards.values())}
        if self._ties:
            metadata["tied_weights"] = self._ties
        weight_map = {name: file for file, shard in shards.items() for name in shard.names}
        return self._staged_json({"metadata": metadata, "weight_map": weight_map})

    def _staged_json(self, content: dict[str, Any]) -> Path:
        path = self._staging / f"{uuid.uuid4().hex}.part"
        path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        return self._flushed(path)

    def _copy(self, shard: Shard) -> Shard:
        copy = shard._replace(file=f"{shard.file}.copy")
        try:
            os.link(self._staging / shard.file, self._staging / copy.file)
        except OSError as error:  # a file system without hard links
            pass_on_interruption(error)
            self._flushed(shutil.copyfile(self._staging / shard.file, self._staging / copy.file))
        return copy

    def _flushed(self, path: Path) -> Path:
        if self._fsync:
            disk.flush_file(path)
        return path
