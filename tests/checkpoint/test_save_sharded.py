import errno
import fcntl
import itertools
import json
import os
import shutil
import threading
import weakref
from collections import OrderedDict, UserDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import ftsafe
from ftsafe.checkpoint import other_saves, shards
from ftsafe.checkpoint.file_format import DTYPE_CODES
from ftsafe.stress.trial import identical
from support import LIMIT, elsewhere, run_program, spawn, wait_until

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
def test_a_tied_weight_is_stored_under_each_name_and_listed_unlike_other_views(tmp_path, form):
    weight, wave = torch.nn.Parameter(torch.arange(9.0).view(3, 3)), torch.tensor([1j])
    kept = {"embed": weight, "row": weight[0], "turned": weight.T, "equal": weight.clone(), "imag": wave.conj().imag}
    state = kept | {"head": weight.detach()}
    index = ftsafe.save_sharded(form(state), tmp_path, 40)
    assert identical(load(tmp_path), state)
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
        index = ftsafe.save_sharded(stream(), tmp_path)
    assert identical(load(tmp_path), expected) and "tied_weights" not in index.read_text()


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

    assert "tied_weights" not in ftsafe.save_sharded(stream(), tmp_path, size).read_text()
    found = load(tmp_path)
    assert all(torch.equal(found[name].view(torch.int32), want.view(torch.int32)) for name, want in expected.items())


@pytest.mark.parametrize("base", [UserDict, OrderedDict])
def test_a_mapping_that_makes_its_tensors_on_demand_is_a_stream(tmp_path, base):
    class Decompressing(base):
        buffer = torch.zeros(4)

        def __getitem__(self, name):
            return self.buffer.copy_(super().__getitem__(name))

    ftsafe.save_sharded(Decompressing(filled(3, 0)), tmp_path)
    assert identical(load(tmp_path), filled(3, 0))


def during_the_first_write(monkeypatch, action):
    write, actions = shards.write_file, [action]

    def write_then_act(*arguments):
        write(*arguments)
        if actions:
            actions.pop()()

    monkeypatch.setattr(shards, "write_file", write_then_act)


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], fused=True).step()


CHANGES = {
    "one value": lambda weight: weight.detach()[3, 5].add_(1),
    "a fused optimizer": fused_step,
    "data": lambda weight: weight.data.mul_(2),
    "numpy": lambda weight: weight.detach().numpy()[17].fill(0),
}


@pytest.mark.parametrize("name", ["written", "waiting"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_changes_during_the_save_is_named_and_nothing_is_published(tmp_path, monkeypatch, change, name):
    class State(OrderedDict):
        pass

    ftsafe.save_sharded(filled(2, 0), tmp_path, 16)
    before = files(tmp_path)
    state = State({each: torch.nn.Parameter(torch.ones(300, 300)) for each in ("written", "waiting")})
    during_the_first_write(monkeypatch, lambda: CHANGES[change](state[name]))
    with pytest.raises(RuntimeError, match=f"'{name}' changed during the save"):
        ftsafe.save_sharded(state, tmp_path, 16, workers=1)
    assert files(tmp_path) == before


@pytest.mark.parametrize("change", [lambda tensor: tensor.add_(1), lambda tensor: tensor.untyped_storage().resize_(0)])
def test_so_is_an_inference_tensor_that_is_changed_or_freed(tmp_path, monkeypatch, change):
    with torch.inference_mode():
        state = filled(1, 0)
    during_the_first_write(monkeypatch, torch.inference_mode()(lambda: change(state["w0"])))
    with pytest.raises(RuntimeError, match="'w0' changed during the save"):
        ftsafe.save_sharded(state, tmp_path)


def test_a_model_may_run_and_be_given_new_tensors_during_its_save(tmp_path, monkeypatch):
    def use():
        model(torch.ones(2, 4)).sum().backward()
        model.double()

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).eval()
    model[0].bias.data[0] = torch.nan
    expected = {name: tensor.numpy().tobytes() for name, tensor in model.state_dict().items()}
    during_the_first_write(monkeypatch, use)
    ftsafe.save_sharded(model, tmp_path, 16, workers=1)
    assert {name: tensor.numpy().tobytes() for name, tensor in load(tmp_path).items()} == expected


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
        ftsafe.save_sharded(after, folder, 16)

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
            assert identical(load(elsewhere(ftsafe.save_sharded, filled(3, 10), tmp_path, 16).parent), filled(3, 10))

    ftsafe.save_sharded(stream(), tmp_path, 16, workers=1)
    assert identical(load(tmp_path), filled(3, 0)) and len(files(tmp_path)) == 4


@pytest.mark.parametrize("file_system", ["no flock", "flock that binds one machine"], indirect=True)
def test_no_save_enters_anothers_switch(tmp_path, monkeypatch, file_system):
    replace, refusals = os.replace, []

    def replace_after_a_rivals_try(source, target):
        with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="another save") as refusal:
            patch.setattr(os, "replace", replace)
            elsewhere(ftsafe.save_sharded, filled(2, 20), tmp_path, 16)
        refusals.append(refusal)
        replace(source, target)

    ftsafe.save_sharded(filled(2, 0), tmp_path, 16)
    monkeypatch.setattr(other_saves, "_PATIENCE", 0)
    monkeypatch.setattr(os, "replace", replace_after_a_rivals_try)
    ftsafe.save_sharded(filled(2, 10), tmp_path, 16)
    assert len(refusals) == 6 and identical(load(tmp_path), filled(2, 10))


@pytest.mark.parametrize("route", ["directly", "by a link", "through a pool"])
def test_a_stream_cannot_save_into_its_own_folder_but_can_into_another(tmp_path, file_system, route):
    folder = tmp_path / "model"
    ftsafe.save_sharded(filled(2, 0), folder, 16)
    (tmp_path / "link").symlink_to(folder)

    def stream(inner_folder):
        yield "w", torch.ones(4)
        if route == "through a pool":
            pool.submit(ftsafe.save_sharded, filled(1, 10), inner_folder).result(LIMIT)
        else:
            ftsafe.save_sharded(filled(1, 10), inner_folder)

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match="from inside a save to that folder"):
            ftsafe.save_sharded(stream(tmp_path / "link" if route == "by a link" else folder), folder)
        assert identical(load(folder), filled(2, 0)) and len(files(folder)) == 3
        ftsafe.save_sharded(stream(folder / "inner"), folder)
        assert identical(load(folder / "inner"), filled(1, 10))
        pool.submit(ftsafe.save_sharded, filled(1, 20), folder).result(LIMIT)


def test_a_save_waits_its_turn_only_while_the_other_makes_progress(tmp_path, monkeypatch):
    last_write, looks, progress = other_saves._last_write, [], itertools.count()

    def look(staging):
        looks.append(staging)
        return next(progress) if is_writing else last_write(staging)

    def stream():
        nonlocal is_writing
        yield "w", torch.ones(4)
        monkeypatch.setattr(other_saves, "_last_write", look)
        other = spawn(ftsafe.save_sharded, filled(1, 10), tmp_path)
        wait_until(lambda: len(looks) > 5)
        assert len(os.listdir(tmp_path)) == 1
        is_writing = False
        assert identical(load(other.result(LIMIT).parent), filled(1, 10))

    is_writing = True
    monkeypatch.setattr(other_saves, "_STALLED_AFTER", 0)
    ftsafe.save_sharded(stream(), tmp_path)
    assert identical(load(tmp_path), {"w": torch.ones(4)})


def test_the_first_save_may_come_after_the_main_thread_has_ended(tmp_path):
    run_program(f"""
        import atexit, threading, torch, ftsafe
        def save(name):
            ftsafe.save_sharded({{"a": torch.ones(4), "b": torch.ones(4)}}, f"{tmp_path}/{{name}}", 16)
        atexit.register(save, "atexit")
        threading.Thread(target=lambda: (threading.main_thread().join(), save("thread"))).start()
    """)
    for name in ("atexit", "thread"):
        assert identical(load(tmp_path / name), {"a": torch.ones(4), "b": torch.ones(4)})


def test_a_save_that_can_start_no_thread_writes_on_its_own(tmp_path, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(shards, "Thread", type("Refused", (threading.Thread,), {"start": refuse}))
    ftsafe.save_sharded(filled(3, 0), tmp_path, 16)
    assert identical(load(tmp_path), filled(3, 0))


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


@pytest.mark.parametrize("owner", ["-elsewhere-0-1-locked", ""])
def test_what_an_unknown_owner_left_is_cleared_up_after_a_day(tmp_path, owner):
    (left := tmp_path / f".ftsafe-staging-0123456789ab{owner}").mkdir()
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
        (ONE, {}, "a model, a state dict or"),
        (torch.nn.ReLU(), {}, "no tensors"),
        (torch.nn.LazyLinear(2), {}, "'weight' belongs to a lazy module"),
        (torch.nn.Linear(2, 2, device="meta"), {}, "'weight' is on the meta device"),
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
