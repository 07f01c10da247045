"""save_sharded against save_pretrained, and its host memory on a stream."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import ftsafe

SHARD_MIB, TENSOR_MIB, WORKERS = 128, 32, 2


def model_of_half_a_gigabyte():
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.LlamaConfig(
        vocab_size=8192, hidden_size=1024, intermediate_size=2816, num_hidden_layers=10, num_attention_heads=8
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(1)
    return model


def speed(root):
    model, folder = model_of_half_a_gigabyte(), root / "speed"
    variants = {
        "stock": lambda: model.save_pretrained(folder, max_shard_size="50MB"),
        "1 thread": lambda: ftsafe.save_sharded(model.state_dict(), folder, "50MB", workers=1),
        "2 threads": lambda: ftsafe.save_sharded(model.state_dict(), folder, "50MB", workers=2),
    }
    seconds = {name: [] for name in variants}
    for _ in range(11):
        for name, save in variants.items():
            start = time.perf_counter()
            save()
            seconds[name].append(time.perf_counter() - start)
            shutil.rmtree(folder)
    stock = statistics.median(seconds.pop("stock"))
    for name, target in [("1 thread", "no target"), ("2 threads", "target at least 1.7x")]:
        ours = statistics.median(seconds[name])
        print(f"save_sharded, {name}: {stock / ours:.2f}x save_pretrained ({ours:.3f} s against {stock:.3f}), {target}")


def print_peak_growth(folder):
    """Run in a process of its own, because the peak never comes down."""

    def resident_mib(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024

    ftsafe.save_sharded(iter([("warm", torch.ones(1))]), folder)
    before = resident_mib("VmRSS")
    stream = ((f"w{number}", torch.ones(TENSOR_MIB << 18)) for number in range(48))
    ftsafe.save_sharded(stream, folder, SHARD_MIB << 20, WORKERS)
    print(
        f"save_sharded peak memory, streaming {48 * TENSOR_MIB} MiB in {SHARD_MIB} MiB shards on {WORKERS} threads:"
        f" +{resident_mib('VmHWM') - before:.0f} MiB, target near {SHARD_MIB * WORKERS} MiB (a shard per worker)"
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_peak_growth(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            speed(Path(scratch))
            sys.stdout.flush()
            subprocess.run([sys.executable, __file__, scratch], check=True)
