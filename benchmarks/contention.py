"""What stock threads on one tiny Llama contend for: a profile against processes, and two ways to share less.

The profile needs Linux's perf. Deferred reference counting needs a free-threaded Python 3.14.
"""

import ctypes
import random
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from os import getpid

import torch
from harness import estimate, report, seconds

from ftsafe.stress.models import tiny_llama, token_ids

ROUNDS, REPEATS, PROFILED_REPEATS, SYMBOLS = 61, 40, 3000, 12
SHARED, PROCESSES = "one model", "processes"
LIBRARIES, MODEL_TOO, OWN = "the libraries' objects deferred", "the model's objects deferred too", "a model each"
jobs = []


def defer(holders):
    enable = ctypes.pythonapi.PyUnstable_Object_EnableDeferredRefcount
    with warnings.catch_warnings(action="ignore"):  # some are deprecated aliases
        for holder in holders:
            for value in (holder, *vars(holder).values()):
                for each in (value, *(vars(value).values() if issubclass(type(value), type) else ())):
                    enable(ctypes.py_object(each))


def set_up(variant):
    torch.set_num_threads(1)
    first = tiny_llama()
    for model in {PROCESSES: [first], OWN: [first, tiny_llama()]}.get(variant, [first, first]):
        ids = token_ids(0)
        jobs.append(lambda model=model, ids=ids: model(ids))
    jobs[0]()
    if variant in (LIBRARIES, MODEL_TOO):
        defer([each for name, each in list(sys.modules.items()) if name.startswith(("torch", "transformers")) and each])
    if variant == MODEL_TOO:
        defer([*first.modules(), *first.parameters(), *first.buffers()])


def time_jobs(repeats):
    return seconds(jobs, repeats)


def measure(sides, repeats=REPEATS):
    return max(future.result() for future in [side.submit(time_jobs, repeats) for side in sides])


def profile(sides):
    """Return the samples by library and symbol."""
    ids = ",".join(str(side.submit(getpid).result()) for side in sides)
    with tempfile.NamedTemporaryFile() as data:
        record = ["perf", "record", "-q", "-e", "cpu-clock", "-F", "2000", "-o", data.name, "-p", ids]
        with subprocess.Popen(record) as perf:
            measure(sides, PROFILED_REPEATS)
            perf.terminate()
        command = ["perf", "report", "-i", data.name, "--stdio", "--fields", "sample,dso,symbol"]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    samples = Counter()
    for count, library, symbol in re.findall(r"^ *(\d+) +(\S+) +\[.\] (\S+)", text, re.MULTILINE):
        samples[library, symbol] += int(count)
    return samples


def compare_profiles(threads, processes):
    total, by_library = processes.total(), Counter()
    report("CPU samples of two threads, over two processes", f"{threads.total() / total - 1:+.1%}")
    threads.subtract(processes)
    for (library, _), extra in threads.items():
        by_library[library] += extra
    for library, extra in by_library.most_common(6):
        report(f"  of that, in {library}", f"{extra / total:+.1%}")
    for (_, symbol), extra in threads.most_common(SYMBOLS):
        report(f"    {symbol[:60]}", f"{extra / total:+.1%}")


def main():
    with ExitStack() as running:
        variants = {
            variant: [
                running.enter_context(ProcessPoolExecutor(1, get_context("spawn"), set_up, [variant]))
                for _ in range(2 if variant == PROCESSES else 1)
            ]
            for variant in (SHARED, LIBRARIES, MODEL_TOO, OWN, PROCESSES)
        }
        for sides in variants.values():
            measure(sides)
        orders = [random.Random(seed).sample(list(variants), len(variants)) for seed in range(ROUNDS)]
        rounds = [{variant: measure(variants[variant]) for variant in order} for order in orders]
        for variant in (SHARED, LIBRARIES, MODEL_TOO, OWN):
            speed = estimate(times[PROCESSES] / times[variant] for times in rounds)
            report(f"two stock threads of two processes: {variant}", f"{speed:.1%}")
        if shutil.which("perf"):
            compare_profiles(profile(variants[SHARED]), profile(variants[PROCESSES]))
        else:
            print("Install perf for the profile.")


if __name__ == "__main__":
    main()
