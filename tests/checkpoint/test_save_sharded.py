import errno
import fcntl
import itertools
import json
import os
import shutil
import threading
import warnings
import weakref
from collections import UserDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import ftsafe
from ftsafe._errors import FtsafeWarning
from ftsafe.checkpoint import other_saves, shards
from ftsafe.checkpoint.file_format import DTYPE_CODES
from ftsafe.stress.trial import identical
from support import LIMIT, run_program, spawn, wait_until

pytestmark = pytest.mark.every_stack
INDEX = "model.safetensors.index.json"


def load(folder, prefer_lone_shard=True):
    """Read as loaders do: `model.safetensors` if it is there, else whatever the index lists."""
    if (folder / "model.safetensors").exists() and (prefer_lone_shard or not (folder / INDEX).exists()):
        return load_file(folder / "model.safetensors")
    if not (folder / INDEX).exists():
        return None
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in weight_map.items()}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def filled(count, value, size=4):
    return {f"w{n}": torch.full((size,), float(value + n)) for n in range(count)}


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.int64]))
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    tensor = torch.randint(0, 100, shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 9)))).to(dtype)
    return tensor.transpose(0, -1) if shape and draw(st.booleans()) else tensor


@given(st.dictionaries(st.text(st.characters(codec="utf-8")), tensors(), min_size=1), st.integers(1, 200))
def test_any_state_dict_reads_back_and_the_bytes_depend_on_neither_workers_nor_laziness(tmp_path_factory, state, size):
    one, many = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("many")
    index = json.loads(ftsafe.save_sharded(state, one, size, workers=1).read_text())
    ftsafe.save_sharded(iter(state.items()), many, size, workers=3)
    assert identical(load(one), state) and files(one) == files(many)
    assert index["metadata"] == {"total_size": sum(tensor.nbytes for tensor in state.values())}
    for path in one.glob("*.safetensors"):
        shard = load_file(path)
        assert len(shard) == 1 or sum(tensor.nbytes for tensor in shard.values()) <= size


def test_every_dtype_that_safetensors_writes_gives_its_bytes(tmp_path):
    from safetensors.torch import save

    compared = 0
    for dtype in DTYPE_CODES:
        state = {"w": torch.ones(2, 16, dtype=torch.uint8).view(dtype)}
        try:
            expected = save(state, {"format": "pt"})
        except Exception:  # a dtype newer than this safetensors
            continue
        ftsafe.save_sharded(state, tmp_path)
        assert (tmp_path / "model.safetensors").read_bytes() == expected, dtype
        compared += 1
    assert compared >= 15


@pytest.mark.parametrize("form", [dict, lambda state: iter(state.items())], ids=["dict", "stream"])
def test_a_tied_weight_is_stored_once_and_other_views_in_full(tmp_path, form):
    weight, wave = torch.nn.Parameter(torch.arange(9.0).view(3, 3)), torch.tensor([1j])
    kept = {"embed": weight, "row": weight[0], "turned": weight.T, "equal": weight.clone(), "imag": wave.conj().imag}
    with pytest.warns(FtsafeWarning, match=r"'head' \(as 'embed'\)") as caught:
        index = ftsafe.save_sharded(form(kept | {"head": weight.detach()}), tmp_path, 40)
    assert [warning.filename for warning in caught] == [__file__]
    assert identical(load(tmp_path), kept)
    assert json.loads(index.read_text())["metadata"]["tied_weights"] == {"head": "embed"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("refill", ["fresh", "torch", "same values", "numpy"])
def test_a_stream_that_reuses_memory_has_no_ties(tmp_path, refill, mode):
    expected = {f"w{n}": torch.full((4,), 0.0 if refill == "same values" else float(n)) for n in range(6)}

    def stream():
        buffer = torch.zeros(4)
        for name, tensor in expected.items():
            if refill == "numpy":
                buffer.numpy()[:] = tensor.numpy()
                yield name, buffer
            else:
                yield name, tensor.clone() if refill == "fresh" else buffer.copy_(tensor)

    with mode():
        ftsafe.save_sharded(stream(), tmp_path)
    assert identical(load(tmp_path), expected)


@pytest.mark.parametrize("size", [8, "1GB"], ids=["first name on disk", "first name in memory"])
@pytest.mark.parametrize("place", [0, 1 << 18, -1])
def test_refills_that_differ_in_one_bit_are_not_tied(tmp_path, size, place):
    buffer = torch.zeros((1 << 19) + 3)
    expected = {"before": buffer.clone(), "after": buffer.clone()}
    expected["after"][place] = -0.0

    def stream():
        yield "before", buffer
        buffer.numpy()[place] = -0.0
        yield "after", buffer

    ftsafe.save_sharded(stream(), tmp_path, size)
    found = load(tmp_path)
    assert all(torch.equal(found[name].view(torch.int32), want.view(torch.int32)) for name, want in expected.items())


def test_a_mapping_that_makes_its_tensors_on_demand_is_a_stream(tmp_path):
    class Decompressing(UserDict):
        buffer = torch.zeros(4)

        def __getitem__(self, name):
            return self.buffer.copy_(self.data[name])

    ftsafe.save_sharded(Decompressing(filled(3, 0)), tmp_path)
    assert identical(load(tmp_path), filled(3, 0))


def test_where_warnings_are_errors_a_tie_keeps_the_old_checkpoint(tmp_path):
    ftsafe.save_sharded(filled(2, 0), tmp_path)
    with warnings.catch_warnings(action="error"), pytest.raises(FtsafeWarning, match="'second'"):
        ftsafe.save_sharded(dict.fromkeys(["first", "second"], torch.ones(2)), tmp_path)
    assert identical(load(tmp_path), filled(2, 0))


def test_a_stream_is_read_only_one_shard_per_worker_ahead(tmp_path, monkeypatch):
    write, disk_is_ready, writers, alive, pulled = shards.write_file, threading.Event(), [], weakref.WeakSet(), []

    def slow_write(path, tensors, fsync):
        writers.append(path)
        disk_is_ready.wait(LIMIT)
        write(path, tensors, fsync)

    def stream():
        for number in range(40):
            pulled.append((disk_is_ready.is_set(), len(alive)))
            yield f"w{number}", torch.full((4,), float(number))

    def add(writer, name, tensor, alias_of):
        # Not on a worker: without the GIL, a storage object made there would last until that thread next runs.
        alive.add(tensor.untyped_storage())
        stock_add(writer, name, tensor, alias_of)

    stock_add = shards.ShardWriter.add
    monkeypatch.setattr(shards.ShardWriter, "add", add)

    monkeypatch.setattr(shards, "write_file", slow_write)
    saving = spawn(ftsafe.save_sharded, stream(), tmp_path, 32, workers=3)
    wait_until(lambda: len(writers) == 3)
    disk_is_ready.set()
    saving.result(LIMIT)
    assert sum(not was_ready for was_ready, _ in pulled) == 6
    assert max(count for _, count in pulled) <= 6


@pytest.mark.parametrize(("old", "new"), list(itertools.product([0, 1, 2], [1, 2, 3])))
def test_the_folder_holds_a_whole_checkpoint_before_every_step_of_the_switch(tmp_path, monkeypatch, old, new):
    folder, snapshots = tmp_path / "model", []
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    before, after = filled(old, 0) or None, filled(new, 10)
    if before:
        ftsafe.save_sharded(before, folder, 16)

    def after_a_snapshot(step):  # what a writer killed here would leave
        return lambda *a, **k: (
            snapshots.append(shutil.copytree(folder, tmp_path / str(len(snapshots)))),
            step(*a, **k),
        )

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "link"):
            patch.setattr(os, name, after_a_snapshot(getattr(os, name)))
        ftsafe.save_sharded(after, folder, 16, fsync=True)

    ftsafe.save_sharded(after, tmp_path / "fresh", 16)
    assert files(folder) == files(tmp_path / "fresh") | {"config.json": b"{}"}
    assert len(snapshots) > new
    for snapshot in snapshots:
        for found in (load(snapshot), load(snapshot, prefer_lone_shard=False)):
            assert identical(found, after) or (found is None if before is None else identical(found, before))
        ftsafe.save_sharded(after, snapshot, 16)  # the next save clears up
        assert files(snapshot) == files(folder)


def test_a_failed_switch_takes_its_shards_out_again(tmp_path, monkeypatch):
    ftsafe.save_sharded(filled(2, 0), tmp_path, 16)
    before, replace = files(tmp_path), os.replace

    def refuse_the_index(source, target):
        if target.name == INDEX:
            raise OSError(errno.ENOSPC, "full")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse_the_index)
    for count in (2, 3):
        with pytest.raises(OSError, match="full"):
            ftsafe.save_sharded(filled(count, 10), tmp_path, 16)
        assert files(tmp_path) == before


def test_overwriting_works_without_hard_links_and_from_the_old_files_own_tensors(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    ftsafe.save_sharded(filled(2, 0), tmp_path, 16)
    monkeypatch.setattr(os, "link", refuse)
    ftsafe.save_sharded({f"new {name}": tensor for name, tensor in load(tmp_path).items()}, tmp_path, 16)
    assert identical(load(tmp_path), {f"new {name}": tensor for name, tensor in filled(2, 0).items()})


@pytest.fixture(params=["flock", "no flock", "flock that binds one machine"])
def file_system(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "no locks")

    if request.param == "no flock":
        monkeypatch.setattr(fcntl, "flock", refuse)
    elif request.param != "flock":
        machines = itertools.count()
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
        monkeypatch.setattr(other_saves, "_whereabouts", lambda: (str(next(machines)), "0"))
    return request.param


@pytest.mark.parametrize("file_system", ["no flock", "flock that binds one machine"], indirect=True)
def test_a_save_that_overtakes_another_leaves_its_shards_alone(tmp_path, file_system):
    def stream():
        for name, tensor in filled(3, 0).items():
            yield name, tensor
            assert identical(load(ftsafe.save_sharded(filled(3, 10), tmp_path, 16).parent), filled(3, 10))

    ftsafe.save_sharded(stream(), tmp_path, 16, workers=1)
    assert identical(load(tmp_path), filled(3, 0)) and len(files(tmp_path)) == 4


@pytest.mark.parametrize("file_system", ["no flock", "flock that binds one machine"], indirect=True)
def test_no_save_enters_anothers_switch(tmp_path, monkeypatch, file_system):
    replace, refusals = os.replace, []

    def replace_after_a_rivals_try(source, target):
        with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="another save") as refusal:
            patch.setattr(os, "replace", replace)
            ftsafe.save_sharded(filled(2, 20), tmp_path, 16)
        refusals.append(refusal)
        replace(source, target)

    ftsafe.save_sharded(filled(2, 0), tmp_path, 16)
    monkeypatch.setattr(other_saves, "_PATIENCE", 0)
    monkeypatch.setattr(os, "replace", replace_after_a_rivals_try)
    ftsafe.save_sharded(filled(2, 10), tmp_path, 16)
    assert len(refusals) == 6 and identical(load(tmp_path), filled(2, 10))


def test_without_flock_another_process_is_spared_while_it_runs_and_cleared_up_once_killed(tmp_path):
    output = run_program(f"""
        import fcntl, glob, os, signal, torch, ftsafe
        def refuse(*_):
            raise OSError
        fcntl.flock, folder, (heard, told) = refuse, {str(tmp_path)!r}, os.pipe()
        def save_and_count():
            ftsafe.save_sharded({{"w": torch.ones(4)}}, folder)
            print(len(glob.glob(folder + "/.ftsafe-*")))
        def stop(*_):
            os.write(told, b"!")
            signal.pause()

        save_and_count()
        for step in ("stream", "switch"):
            if not (child := os.fork()):
                os.replace = stop
                ftsafe.save_sharded(map(stop, [0]) if step == "stream" else {{"w": torch.zeros(4)}}, folder)
            os.read(heard, 1)
            try:
                if step == "stream":
                    save_and_count()
            finally:
                os.kill(child, signal.SIGKILL)
            os.wait()
            save_and_count()
    """)
    assert output.split() == ["0", "1", "0", "0"]


def test_what_another_machine_left_is_cleared_up_after_a_day(tmp_path):
    (left := tmp_path / ".ftsafe-staging-0123456789ab-elsewhere-0-1-locked").mkdir()
    ftsafe.save_sharded(filled(1, 0), tmp_path)
    os.utime(left, (0, left.stat().st_mtime - 25 * 3600))
    ftsafe.save_sharded(filled(1, 0), tmp_path)
    assert not left.exists()


def test_many_saves_to_one_folder_leave_one_whole(tmp_path, file_system):
    states = [filled(3, 10 * n) for n in range(4)]
    for saving in [spawn(ftsafe.save_sharded, state, tmp_path, 16) for state in states * 3]:
        saving.result(LIMIT)
    assert any(identical(load(tmp_path), state) for state in states) and len(files(tmp_path)) == 4


def test_a_full_disk_and_a_killed_writer_lose_nothing(tmp_path):
    ftsafe.save_sharded(filled(3, 0), tmp_path, 16)
    before = files(tmp_path)
    output = run_program(f"""
        import errno, os, resource, signal, torch, ftsafe
        folder = {str(tmp_path)!r}
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
        try:
            ftsafe.save_sharded({{"small": torch.ones(4), "large": torch.ones(1 << 20)}}, folder, 16)
        except OSError as error:
            print(errno.errorcode[error.errno], len(os.listdir(folder)), flush=True)

        def stream():
            yield from ((f"w{{n}}", torch.ones(4)) for n in range(2))
            os.kill(os.getpid(), signal.SIGKILL)

        if not os.fork():
            ftsafe.save_sharded(stream(), folder, 16, workers=1)
        print(os.wait()[1])
    """)
    assert output.splitlines() == ["EFBIG 4", "9"]
    (abandoned,) = tmp_path.glob(".ftsafe-staging-*")
    assert len(files(abandoned)) == 2
    assert all((tmp_path / name).read_bytes() == content for name, content in before.items())
    ftsafe.save_sharded(filled(3, 0), tmp_path, 16)
    assert files(tmp_path) == before


ONE, FREED = torch.ones(1), torch.ones(9)[3:]
FREED.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    ("bad", "options", "message"),
    [
        ([("a", ONE), ("b", ONE + 1), ("a", ONE + 2)], {"max_shard_size": 4}, "duplicate tensor name 'a'"),
        ({}, {}, "no tensors"),
        ({"a": 3}, {}, "'a' has type int"),
        ({1: ONE}, {}, "name must be a string"),
        ({"__metadata__": ONE}, {}, "reserves"),
        ({"a": ONE.to("meta")}, {}, "'a' is on the meta device"),
        ({"a": ONE.to_sparse()}, {}, "'a' is sparse"),
        ({"a": ONE.to(torch.complex128)}, {}, "dtype torch.complex128"),
        ({"a": FREED}, {}, "memory of 'a' has been freed"),
        ([ONE], {}, "pairs"),
        (torch.nn.ReLU(), {}, "state dict"),
        ({"a": ONE}, {"max_shard_size": "big"}, "max_shard_size must be"),
        ({"a": ONE}, {"workers": 0}, "workers must be at least 1"),
        ({"a": ONE}, {"group": "world"}, "must be a process group"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(tmp_path, bad, options, message):
    ftsafe.save_sharded(filled(2, 0), tmp_path, 16)
    before = files(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        ftsafe.save_sharded(bad, tmp_path, **options)
    assert files(tmp_path) == before
