"""What the benchmarks share. Variants alternate within one run, and a figure is the median of the rounds' ratios.

Each figure comes with a 95% confidence interval for that median, which assumes nothing about the noise's shape.
"""

import math
import os
import re
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import torch
from huggingface_hub import hf_hub_download

import ftsafe

SMOL, MINI = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = "Threads that share a tokenizer should each get the options that they asked for."


class Estimate(NamedTuple):
    median: float
    low: float
    high: float

    def __format__(self, spec):
        return f"{self.median:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def __sub__(self, number):
        return Estimate(*(each - number for each in self))

    def __rmul__(self, number):
        return Estimate(*(number * each for each in self))


def estimate(samples):
    """The interval runs between the order statistics that the sign test gives."""
    ordered = sorted(samples)
    count = len(ordered)
    tails = accumulate(math.comb(count, below) for below in range(count))
    outside = max(0, sum(40 * tail <= 2**count for tail in tails) - 1)  # in integers: 2**1024 is too large for a float
    return Estimate(statistics.median(ordered), ordered[outside], ordered[-1 - outside])


def seconds(jobs, repeats):
    """Return the time that it takes to repeat each job, all at once and each on its own thread."""
    start = threading.Barrier(len(jobs))

    def repeat(job):
        with torch.no_grad():
            for _ in range(1 + repeats // 5):  # turning shims on or off makes the interpreter specialise again
                job()
            start.wait()
            began = time.perf_counter()
            for _ in range(repeats):
                job()
            if torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()
            return time.perf_counter() - began

    with ThreadPoolExecutor(len(jobs)) as pool:
        return max(pool.map(repeat, jobs))


def median_ratio(numerator, denominator, rounds):
    ratios = []
    for number in range(rounds):
        results = {measure: measure() for measure in (numerator, denominator)[:: 1 if number % 2 else -1]}
        ratios.append(results[numerator] / results[denominator])
    return estimate(ratios)


def timer(jobs, repeats, block=nullcontext):
    def measure():
        with block():
            return seconds(jobs, repeats)

    return measure


def shimmed_over_stock(jobs, repeats, rounds):
    return median_ratio(timer(jobs, repeats, ftsafe.patched), timer(jobs, repeats), rounds)


def folder_of(name):
    """Download a model, so that loading it asks the hub nothing."""
    files = [hf_hub_download(name, file) for file in ("config.json", "generation_config.json", "model.safetensors")]
    return Path(files[0]).parent


def memory_mib(field, process="self"):
    """Return a figure from /proc: VmRSS, RssAnon (private memory) or VmHWM (the peak)."""
    text = Path(f"/proc/{process}/status").read_text()
    return int(re.search(rf"^{field}:\s+(\d+)", text, re.MULTILINE)[1]) / 1024


def report(what, figure, target=""):
    print(f"{what:68} {figure!s:>26}   {target and 'target: '}{target}", flush=True)
