"""save_sharded against save_pretrained, and its host memory on a stream."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from timeit import timeit

import torch
from harness import median_ratio, memory_mib, report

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


def speed(folder):
    model = model_of_half_a_gigabyte()

    def timing(save):
        def measure():
            duration = timeit(save, number=1)
            shutil.rmtree(folder)
            return duration

        return measure

    stock = timing(lambda: model.save_pretrained(folder, max_shard_size="50MB"))
    for workers, target in [(1, ""), (2, ">= 1.7x")]:
        ours = timing(lambda workers=workers: ftsafe.save_sharded(model.state_dict(), folder, "50MB", workers))
        report(
            f"save_sharded on {workers} thread(s), speed over save_pretrained",
            f"{median_ratio(stock, ours, 15):.2f}x",
            target,
        )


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
            speed(Path(scratch, "speed"))
            subprocess.run([sys.executable, __file__, scratch], check=True)
