"""How soon the explorer finds three known races in the stock libraries, and how reliably their tokens replay."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import torch
from accelerate import init_empty_weights
from accelerate.utils import patch_environment
from harness import estimate, report
from transformers import LlamaForCausalLM

from ftsafe.stress import explore
from ftsafe.stress.models import tiny_llama

ROUNDS, REPLAYS = 7, 20


@contextmanager
def under_load():
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def measure(what, *threads, **options):
    finds = [explore(*threads, seconds=10, **options) for _ in range(ROUNDS)]
    found = finds[0]
    figure = f"{estimate(each.seconds for each in finds):.2f} s" if all(each.failure for each in finds) else "not found"
    report(f"explorer finds and shrinks: {what}", figure, "<= 2 s")
    if found.failure:
        with under_load():
            again = [explore(*threads, replay=found.failure.token, **options).failure for _ in range(REPLAYS)]
        same = sum(failure is not None and failure.headline == found.failure.headline for failure in again)
        report("  its token replays, with every core busy", f"{same} of {REPLAYS}", str(REPLAYS))


def check_cuda():
    with patch_environment(PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        pass


def build_empty():
    with init_empty_weights():
        torch.nn.Linear(2, 2)


def main():
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    measure("patch_environment KeyError", check_cuda, check_cuda)
    measure("init_empty_weights leak", build_empty, build_empty, check=lambda: not torch.nn.Linear(2, 2).weight.is_meta)

    with tempfile.TemporaryDirectory() as folder:
        tiny_llama(num_hidden_layers=1).save_pretrained(folder)

        def load(dtype):
            return lambda: LlamaForCausalLM.from_pretrained(folder, dtype=dtype)

        def float32_by_default():
            assert torch.empty(1).dtype == torch.float32, "the default dtype changed"

        load(torch.bfloat16)()  # the libraries import more on first use
        measure("from_pretrained dtype, seen by a bystander", load(torch.bfloat16), float32_by_default)
        measure(
            "from_pretrained dtype, left behind", load(torch.bfloat16), load(torch.float16), check=float32_by_default
        )


if __name__ == "__main__":
    main()
