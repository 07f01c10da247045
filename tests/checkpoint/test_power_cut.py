"""A save is recorded, and the disk is rebuilt as a power cut at each moment could have left it."""

import errno
import itertools
import json
import os
import stat
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ftsafe
from ftsafe.checkpoint import shards
from ftsafe.stress.models import tiny_llama
from ftsafe.stress.trial import identical

pytestmark = pytest.mark.every_stack
INDEX = "model.safetensors.index.json"


class Disk:
    """A file has the bytes of its last flush. A folder has the entries of its last, and any of the changes since."""

    def __init__(self, root, folder):
        self.root, self.folder = root, folder
        self.outcomes = set()
        """What the folder may hold after a cut at any moment so far."""
        self._flushed = {}
        self._open = ExitStack()
        self._lock = threading.RLock()

    @contextmanager
    def recording(self):
        def recorded(step):
            def run(*args, **kwargs):
                with self._lock:
                    result = step(*args, **kwargs)
                    self.outcomes |= self.outcomes_now()
                    return result

            return run

        def fsync(descriptor):
            self._flush(Path(os.readlink(f"/proc/self/fd/{descriptor}")))

        with self._open, pytest.MonkeyPatch.context() as patch:
            for path in (self.root, *self.root.rglob("*")):
                self._flush(path)
            patch.setattr(os, "fsync", recorded(fsync))
            patch.setattr(shards, "write_file", recorded(shards.write_file))
            for name in ("replace", "rename", "link", "unlink", "mkdir"):
                patch.setattr(os, name, recorded(getattr(os, name)))
            yield self

    def outcomes_now(self):
        if not self.folder.exists():
            return {()}
        outcomes = set() if self._leads_to(self.folder) else {()}
        flushed, live = self._flushed.get(self.folder.stat().st_ino, {}), self._entries(self.folder)
        names = sorted(name for name in flushed | live if not name.startswith("."))
        for inodes in itertools.product(*({flushed.get(name), live.get(name)} for name in names)):
            outcomes.add(tuple((n, self._flushed.get(i, b"")) for n, i in zip(names, inodes, strict=True) if i))
        return outcomes

    def _leads_to(self, path):
        if path == self.root:
            return True
        return path.name in self._flushed.get(path.parent.stat().st_ino, {}) and self._leads_to(path.parent)

    def _flush(self, path):
        if path.is_relative_to(self.root):
            self._flushed[self._inode(path)] = self._entries(path) if path.is_dir() else path.read_bytes()

    def _entries(self, folder):
        return {path.name: self._inode(path) for path in folder.iterdir()}

    def _inode(self, path):
        if path.stat().st_ino not in self._flushed:  # kept open, so that no later file gets its number
            self._open.callback(os.close, os.open(path, os.O_RDONLY))
            self._flushed[path.stat().st_ino] = {} if path.is_dir() else b""
        return path.stat().st_ino


def record(root, folder, tensors, size, **options):
    """Return every outcome of a cut during the save, and those of a cut once it has returned."""
    with Disk(root, folder).recording() as disk:
        ftsafe.save_sharded(tensors, folder, size, **options)
        return sorted(disk.outcomes), sorted(disk.outcomes_now())


def rebuilt(outcome, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cut")
    for name, content in outcome:
        (folder / name).write_bytes(content)
    return folder


def readings(outcome):
    """Return what a loader that prefers the lone shard finds, and what one that prefers the index does."""
    from safetensors.torch import load

    files, found = dict(outcome), []
    if "model.safetensors" in files:
        found.append(load(files["model.safetensors"]))
    if INDEX in files:
        found.append({name: load(files[file])[name] for name, file in json.loads(files[INDEX])["weight_map"].items()})
    return found or [None]


def filled(count, value):
    return {f"w{n}": torch.full((4,), float(value + n)) for n in range(count)}


@pytest.mark.parametrize("has_links", [True, False], ids=["links", "no links"])
@pytest.mark.parametrize(("old", "new"), list(itertools.product([0, 1, 2], [1, 2, 3])))
def test_a_cut_at_any_moment_leaves_one_whole_checkpoint(tmp_path, monkeypatch, old, new, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    folder, before, after = tmp_path / "runs" / "first" / "model", filled(old, 0) or None, filled(new, 10)
    if before:
        ftsafe.save_sharded(before, folder, 16)
    during, afterwards = record(tmp_path, folder, after, 16)
    assert len(during) > new
    for found in itertools.chain.from_iterable(map(readings, during)):
        assert identical(found, after) or (found is None if before is None else identical(found, before))
    assert all(identical(found, after) for outcome in afterwards for found in readings(outcome))


def test_without_fsync_nothing_is_flushed_and_the_replay_finds_the_loss(tmp_path):
    ftsafe.save_sharded(filled(2, 0), tmp_path, 16)
    during, _ = record(tmp_path, tmp_path, filled(2, 10), 16, fsync=False)
    assert any(outcome and not any(content for _, content in outcome) for outcome in during)


@pytest.mark.parametrize(("old_size", "new_size"), [("1GB", "1GB"), ("1GB", "40KB"), ("40KB", "1GB")])
def test_a_config_changes_in_the_same_step_as_its_weights(tmp_path, tmp_path_factory, old_size, new_size):
    from transformers import AutoModelForCausalLM

    old = tiny_llama(num_hidden_layers=1, hidden_act="relu")
    new = tiny_llama(num_hidden_layers=1, tie_word_embeddings=True)
    ftsafe.save_sharded(old, tmp_path, old_size)
    during, afterwards = record(tmp_path, tmp_path, new, new_size)

    def which(folder):
        model = AutoModelForCausalLM.from_pretrained(folder)
        meant = old if model.config.hidden_act == "relu" else new
        assert identical(model.state_dict(), meant.state_dict())
        return meant

    assert {which(rebuilt(outcome, tmp_path_factory)) for outcome in during} == {old, new}
    assert {which(rebuilt(outcome, tmp_path_factory)) for outcome in afterwards} == {new}

    # A later save of weights alone must not leave the config pinned to those of the save that was cut short.
    pinned = next(outcome for outcome in during if b"transformers_weights" in dict(outcome)["config.json"])
    folder = rebuilt(pinned, tmp_path_factory)
    new.model.norm.weight.data.add_(1)
    ftsafe.save_sharded(new.state_dict(), folder)
    assert which(folder) is new and not list(folder.glob("*ftsafe*"))
    assert (folder / "config.json").read_bytes() == (tmp_path / "config.json").read_bytes()


def test_shards_are_flushed_side_by_side(tmp_path, monkeypatch):
    fsync, together = os.fsync, threading.Barrier(3, timeout=30)

    def flush(descriptor):
        if threading.current_thread().name == "ftsafe-save":
            flushers.append(together.wait())
        fsync(descriptor)

    flushers = []
    monkeypatch.setattr(os, "fsync", flush)
    ftsafe.save_sharded(filled(3, 0), tmp_path, 16, workers=3)
    assert sorted(flushers) == [0, 1, 2]


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO])
@pytest.mark.parametrize("kind", [stat.S_IFREG, stat.S_IFDIR], ids=["file", "folder"])
def test_a_failed_flush_keeps_the_old_checkpoint_unless_folders_have_none(tmp_path, monkeypatch, kind, code):
    def flush(descriptor):
        if stat.S_IFMT(os.fstat(descriptor).st_mode) == kind:
            raise OSError(code, "refused")

    ftsafe.save_sharded(filled(1, 0), tmp_path)
    monkeypatch.setattr(os, "fsync", flush)
    if (kind, code) == (stat.S_IFDIR, errno.EINVAL):
        ftsafe.save_sharded(filled(1, 10), tmp_path)
        assert identical(load_file(tmp_path / "model.safetensors"), filled(1, 10))
    else:
        with pytest.raises(OSError, match="fsync=False" if code == errno.EINVAL else "refused"):
            ftsafe.save_sharded(filled(1, 10), tmp_path)
        assert identical(load_file(tmp_path / "model.safetensors"), filled(1, 0))
    assert len(os.listdir(tmp_path)) == 2
