"""Loading SmolLM2: the cost of one load, and how far two threads overlap.

Each side has a process of its own, because concurrent loads leave stock transformers broken for good.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
import transformers
from harness import SMOL, folder_of, median_ratio, report, seconds

import ftsafe

ROUNDS = {torch.bfloat16: 101, torch.float32: 15}


def set_up(is_shimmed):
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    if is_shimmed:
        ftsafe.install()


def time_loads(folder, dtype, threads):
    return seconds([partial(transformers.AutoModelForCausalLM.from_pretrained, folder, dtype=dtype)] * threads, 2)


def compare(folder, dtype):
    stock, shimmed = (ProcessPoolExecutor(1, get_context("spawn"), set_up, [is_shimmed]) for is_shimmed in (0, 1))

    def timer(side, threads):
        return lambda: side.submit(time_loads, folder, dtype, threads).result()

    with stock, shimmed:
        ratio = median_ratio(timer(shimmed, 1), timer(stock, 1), ROUNDS[dtype])
        report(f"one load in {dtype}, over stock", f"{ratio - 1:+.1%}", "<= 3%")
        for name, side, target in [("stock", stock, ""), ("ftsafe", shimmed, ">= 1.3x")]:
            speedup = 2 * median_ratio(timer(side, 1), timer(side, 2), 9)
            report(f"loads in {dtype}, two threads over one, {name}", f"{speedup:.2f}x", target)


if __name__ == "__main__":
    for dtype in (torch.bfloat16, torch.float32):  # as stored, and converted
        compare(folder_of(SMOL), dtype)
