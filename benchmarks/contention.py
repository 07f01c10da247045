"""What keeps two threads on one tiny Llama from the speed of two processes: each cause taken away, and a profile.

The profile needs Linux's perf. Freezing needs CPython 3.14t.
"""

import gc
import random
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from os import getpid

import torch
from harness import estimate, report, seconds

import ftsafe
from ftsafe._process.immortal import make_immortal
from ftsafe.stress.models import tiny_llama, token_ids

ROUNDS, REPEATS, PROFILED_REPEATS, SYMBOLS = 61, 40, 3000, 12
PROFILED, PROCESSES = "ftsafe, frozen", "processes"
VARIANTS = ("ftsafe", PROFILED, "stock", "stock, frozen", "stock, frozen, with immortal layers and weights")
jobs = []


def set_up(variant):
    torch.set_num_threads(1)
    if variant.startswith("ftsafe"):
        ftsafe.install()
    model = tiny_llama()
    jobs.extend(lambda ids=token_ids(0): model(ids) for _ in range(1 if variant == PROCESSES else 2))  # noqa: B008
    jobs[0]()
    if "frozen" in variant:
        assert ftsafe.freeze(model)
    if "immortal" in variant:  # which could then never be freed
        held = [each for module in model.modules() for each in (vars(module), *vars(module).values())]
        make_immortal([*model.modules(), *model.parameters(), *model.buffers(), *held, *gc.get_referents(*held)])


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
            for variant in (*VARIANTS, PROCESSES)
        }
        for sides in variants.values():
            measure(sides)
        orders = [random.Random(seed).sample(list(variants), len(variants)) for seed in range(ROUNDS)]
        rounds = [{variant: measure(variants[variant]) for variant in order} for order in orders]
        for variant in VARIANTS:
            speed = estimate(times[PROCESSES] / times[variant] for times in rounds)
            report(f"of two processes: {variant}", f"{speed:.1%}")
        if shutil.which("perf"):
            compare_profiles(profile(variants[PROFILED]), profile(variants[PROCESSES]))
        else:
            print("Install perf for the profile.")


if __name__ == "__main__":
    main()
