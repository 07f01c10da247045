"""How soon the explorer finds three known races in the stock libraries, and how reliably their tokens replay."""

import os
import tempfile
import time

import torch
from accelerate import init_empty_weights
from accelerate.utils import patch_environment
from transformers import LlamaForCausalLM

from ftsafe.stress import explore
from ftsafe.stress.models import tiny_llama

REPLAYS = 20


def measure(what, *threads, **options):
    started, cpu = time.perf_counter(), time.process_time()
    found = explore(*threads, seconds=10, **options)
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    if found.failure is None:
        print(f"{what}: not found in {found.schedules} runs (target: found within 2 s)")
        return
    print(f"{what}: found and shrunk in {seconds:.2f} s ({cpu:.2f} s of CPU, {found.schedules} runs; target: 2 s)")
    again = [explore(*threads, replay=found.failure.token, **options).failure for _ in range(REPLAYS)]
    same = sum(failure is not None and failure.headline == found.failure.headline for failure in again)
    print(f"{what}: replayed {same} of {REPLAYS} (target: {REPLAYS})")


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
