"""save_sharded against save_pretrained, the cost of comparing two ranks' replicas, and host memory on a stream.

It writes to the temporary folder, which should be on a real disk, and the two ranks need 7 GB of memory.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from timeit import timeit

import torch
import torch.distributed as dist
from harness import median_ratio, memory_mib, report

import ftsafe

SHARD_MIB, TENSOR_MIB, WORKERS = 128, 32, 2
SIZES = [("0.3 GB", 5, "30MB", 21), ("3 GB", 57, "300MB", 7)]
"""A label, the layers, the size of a shard and the rounds."""


def llama(layers):
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.LlamaConfig(
        vocab_size=8192, hidden_size=1024, intermediate_size=2816, num_hidden_layers=layers, num_attention_heads=8
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(1)
    return model


def flush(*paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def remove(folder):
    shutil.rmtree(folder)
    flush(folder.parent)  # or the next save would pay for it


def speed(folder, label, layers, shard_size, rounds):
    model = llama(layers)

    def stock():
        model.save_pretrained(folder, max_shard_size=shard_size)
        flush(*folder.iterdir(), folder, folder.parent)

    def timing(save):
        def measure():
            duration = timeit(save, number=1)
            remove(folder)
            return duration

        return measure

    ratio = median_ratio(timing(stock), timing(lambda: ftsafe.save_sharded(model, folder, shard_size, WORKERS)), rounds)
    report(f"save_sharded of {label} on two threads, speed over save_pretrained", f"{ratio:.2f}x", ">= 1.5x")


def replicas(rank, scratch):
    from ftsafe.checkpoint import ranks

    torch.set_num_threads(1)  # as under torchrun
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=2)
    folder = Path(scratch, "ranks")

    def timing(checksum_of, state, shard_size):
        def measure():
            ranks.checksum_of = checksum_of
            dist.barrier()
            duration = timeit(lambda: ftsafe.save_sharded(state, folder, shard_size, group=dist.group.WORLD), number=1)
            if rank == 0:
                remove(folder)
            return duration

        return measure

    variants = ranks.checksum_of, lambda tensor: b""
    for label, layers, shard_size, rounds in SIZES:
        state = llama(layers).state_dict()
        ratio = median_ratio(*(timing(variant, state, shard_size) for variant in variants), rounds)
        if rank == 0:
            report(f"Comparing replicas of {label} on two ranks, added to the save", f"{ratio - 1:.1%}", "<= 15%")
    dist.destroy_process_group()


def print_peak_growth(folder):
    """Run in a process of its own, because the peak never comes down."""
    ftsafe.save_sharded(iter([("warm", torch.ones(1))]), folder)
    before = memory_mib("VmRSS")
    stream = ((f"w{number}", torch.ones(TENSOR_MIB << 18)) for number in range(48))
    ftsafe.save_sharded(stream, folder, SHARD_MIB << 20, WORKERS)
    what = f"save_sharded peak memory, {48 * TENSOR_MIB} MiB streamed on {WORKERS} threads"
    report(what, f"{memory_mib('VmHWM') - before:+.0f} MiB", f"near {SHARD_MIB * WORKERS} MiB, a shard each")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_peak_growth(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for size in SIZES:
                speed(Path(scratch, "speed"), *size)
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            torch.multiprocessing.spawn(replicas, (scratch,), nprocs=2)
            subprocess.run([sys.executable, __file__, scratch], check=True)
