"""Run by torchrun on two gloo ranks. It asserts as it goes, and leaves an FSDP2 model's checkpoint in "fsdp"."""

import json
import os
import resource
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import ftsafe
from ftsafe.checkpoint import shards
from ftsafe.stress.models import tiny_llama
from ftsafe.stress.trial import identical

dist.init_process_group("gloo", timeout=timedelta(seconds=60))
root, rank, mesh = Path(sys.argv[1]), dist.get_rank(), init_device_mesh("cpu", (2,))
written, write_file = [], shards.write_file
shards.write_file = lambda path, tensors, fsync: (written.extend(tensors), write_file(path, tensors, fsync))


def save(tensors, folder, size="5GB"):
    written.clear()
    index = ftsafe.save_sharded(tensors, root / folder, size, group=dist.group.WORLD)
    return load(index)


def load(index):
    return {
        name: load_file(index.parent / file)[name] for name, file in json.loads(index.read_text())["weight_map"].items()
    }


def fsdp_model_equals_a_single_writers():
    model = tiny_llama(vocab_size=127, intermediate_size=33, tie_word_embeddings=True)  # odd, so splits are uneven
    expected = load(ftsafe.save_sharded(model, root / f"alone{rank}"))
    every_name = expected | {"lm_head.weight": expected["model.embed_tokens.weight"]}
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    assert identical(save(iter(model.state_dict().items()), "fsdp", "8KB"), every_name)
    assert identical(save(model.state_dict(), "fsdp"), every_name)
    assert identical(save(model, "fsdp"), expected)
    assert (root / "fsdp" / "config.json").read_text() == (root / f"alone{rank}" / "config.json").read_text()
    assert 0 < len(written) < len(expected)
    with pytest.raises(ValueError, match="with group="):
        ftsafe.save_sharded(model.state_dict(), root / "no group")


def own_replicated_and_distributed_tensors_mix():
    whole = {"one row": torch.ones(1, 3), "columns": torch.arange(15.0).view(3, 5), "copies": torch.arange(2)}
    placements = {"one row": Shard(0), "columns": Shard(1), "copies": Replicate()}
    parts = {name: distribute_tensor(tensor, mesh, [placements[name]]) for name, tensor in whole.items()}
    own = [{"first": torch.ones(9)}, {f"second{n}": torch.full((9,), n) for n in range(3)}]
    everywhere = {"replicated": torch.arange(7)}
    tensors = own[rank] | parts | everywhere | {"tied": parts["one row"]}
    assert identical(save(tensors, "mixed", 8), whole | own[0] | own[1] | everywhere | {"tied": whole["one row"]})
    return parts


def an_alias_on_one_rank_alone_is_no_tie():
    local = torch.zeros(2)

    def stream():
        yield "before", (spread := DTensor.from_local(local, mesh, [Shard(0)]))
        local.numpy()[:] = rank
        yield "after", spread

    assert identical(save(stream(), "refilled"), {"before": torch.zeros(4), "after": torch.tensor([0.0, 0, 1, 1])})
    views = {"split": DTensor.from_local(local, mesh, [Shard(0)]), f"own{rank}": local}
    assert save(views, "views").keys() == {"split", "own0", "own1"}


def what_ddp_lets_differ_comes_from_the_lowest_rank():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    wrapped(torch.randn(4, 64) + rank).sum().backward()
    states = [None, None]
    dist.all_gather_object(states, dict(model.state_dict()))
    assert not identical(*states)
    assert identical(save(model.state_dict(), "ddp"), states[0])
    in_own_order = sorted(model.state_dict().items(), reverse=bool(rank))  # rank 1 offers the statistics first
    assert identical(save(iter(in_own_order), "ddp", 8), states[0])

    model.register_buffer("seen", torch.tensor(rank))
    assert identical(save(wrapped, "ddp"), states[0] | {"seen": torch.tensor(0)})
    with pytest.raises(ValueError, match="'seen' has different values on ranks 0 and 1"):
        save(model.state_dict(), "ddp")
    model[0].bias.data[5] += rank
    with pytest.raises(ValueError, match=r"'0\.bias' has different values"):
        save(wrapped, "ddp")


def failures_reach_every_rank_and_lose_nothing(parts):
    def contents():
        return {path.name: path.read_bytes() for path in (root / "mixed").iterdir()}

    def fails(message, tensors, **options):
        with pytest.raises(BaseException, match=message):
            arguments = {"folder": root / "mixed", "max_shard_size": 8, "group": dist.group.WORLD} | options
            ftsafe.save_sharded(tensors, **arguments)
        dist.barrier()
        assert contents() == before
        dist.barrier()

    def stream(failing_rank, error=LookupError):
        for name, tensor in parts.items():
            yield name, tensor
            if rank == failing_rank:
                raise error("the stream broke")

    def saving_stream():
        yield from parts.items()
        if rank == 1:
            ftsafe.save_sharded({"w": torch.ones(1)}, root / "mixed")

    before = contents()
    dist.barrier()  # or the other rank begins its next save while this one reads
    fails("the stream broke", stream(0))
    fails("the stream broke", stream(1))
    fails("on rank 0 but", {"w": torch.ones(1 + rank)})
    fails(r"has parts on ranks \[1\]", {} if rank else parts)
    fails("no tensors", {})
    fails("one shared folder", parts, folder=root / f"private{rank}")
    fails("the stream broke", stream(1, SystemExit))
    fails("from inside a save", saving_stream())
    for culprit in (0, 1):
        for message, bad in {"folder": None, "max_shard_size": "big", "workers": 0}.items():
            fails(f"{message} must", parts, **{message: bad} if rank == culprit else {})
        fails("tensors must", None if rank == culprit else parts)

    expert = torch.zeros(1 << 16)
    expert[40_000] = rank
    fails("'expert' has different values", {"expert": expert}, max_shard_size="1GB")
    late = [(f"own{n}", torch.ones(9)) for n in range(3 * rank)]
    fails("'expert' has different values", iter([*late, ("expert", expert)]))
    fails("'expert' has different values", {"expert": DTensor.from_local(expert, mesh, [Replicate()])})

    for tensor in (torch.ones(9), distribute_tensor(torch.ones(9), mesh, [Shard(0)])):
        with pytest.MonkeyPatch.context() as patch:
            if rank == 1:
                patch.setattr(shards, "write_file", lambda *_, tensor=tensor: tensor.data.add_(1))
            fails("'moving' changed during the save", {"moving": tensor, f"own{rank}": torch.ones(9)})

    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    fails("File too large", {f"large{rank}": torch.ones(1 << 20)} | parts)

    def dying_stream():
        yield f"last{rank}", torch.ones(9)
        if rank == 1:
            os._exit(0)

    with pytest.raises(RuntimeError):
        save(dying_stream(), "mixed", 8)
    assert contents() == before


fsdp_model_equals_a_single_writers()
an_alias_on_one_rank_alone_is_no_tie()
what_ddp_lets_differ_comes_from_the_lowest_rank()
failures_reach_every_rank_and_lose_nothing(own_replicated_and_distributed_tensors_mix())
print("rank 0 saw it through", flush=True)
os._exit(0)  # the group has lost a member, so it cannot be shut down in order
