"""Threads on one model under ftsafe, frozen and not, against stock, stock under one lock, and processes.

It runs 1, 2, 4, 8 and 16 threads as far as there are cores, on CUDA where there is one, and draws docs/scaling.svg.
Each side has a process: turning shims on and off in one would undo the interpreter's specialisations.
"""

import multiprocessing
import os
import random
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import torch
import transformers
from harness import MINI, SENTENCE, SMOL, estimate, memory_mib, report, seconds

import ftsafe
from ftsafe.stress.models import tiny_llama, token_ids

PLOT = Path(__file__).resolve().parent.parent / "docs" / "scaling.svg"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COUNTS = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]
VARIANTS = ("stock", "one lock", "ftsafe", "frozen", "processes")
# Many short rounds, because a shared machine's speed drifts within a second.
ROUNDS_AND_REPEATS = {"tiny Llama forward": (151, 40), "MiniLM encode": (61, 8), "SmolLM2 generate": (21, 1)}
TARGETS = {"tiny Llama forward": ">= 97%", "MiniLM encode": ">= 99%"}


@cache
def make_job(name):
    """Return a model, and a call of it."""
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    ids = token_ids(0).to(DEVICE)
    if name.startswith("tiny"):
        tiny = tiny_llama().to(DEVICE)
        return tiny, lambda: tiny(ids)
    if name.startswith("MiniLM"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(MINI)
        mini = transformers.AutoModel.from_pretrained(MINI).to(DEVICE)
        return mini, lambda: mini(**tokenizer(SENTENCE, return_tensors="pt").to(DEVICE))
    smol = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).to(DEVICE)
    return smol, lambda: smol.generate(ids, min_new_tokens=4, max_new_tokens=4, do_sample=False)


@torch.no_grad()
def serve(name, signal):
    (_, job), (_, repeats) = make_job(name), ROUNDS_AND_REPEATS[name]
    while True:
        signal.wait()
        for _ in range(1 + repeats // 5):  # the same warm-up as threads get
            job()
        signal.wait()
        for _ in range(repeats):
            job()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        signal.wait()


@contextmanager
def processes(name, count):
    """Yield a function that times one round, and the workers."""
    context = multiprocessing.get_context("spawn")
    signal = context.Barrier(count + 1)
    workers = [context.Process(target=serve, args=(name, signal), daemon=True) for _ in range(count)]
    for worker in workers:
        worker.start()

    def measure():
        signal.wait()
        signal.wait()
        began = time.perf_counter()
        signal.wait()
        return time.perf_counter() - began

    try:
        measure()
        yield measure, workers
    finally:
        for worker in workers:
            worker.terminate()


def time_threads(name, count, is_locked):
    (_, job), lock = make_job(name), threading.Lock()

    def locked_job():
        with lock:
            job()

    return seconds([locked_job if is_locked else job] * count, ROUNDS_AND_REPEATS[name][1])


def freeze(name):
    model, job = make_job(name)
    job()
    return ftsafe.freeze(model)


def compare(name, stock, shimmed, frozen, count):
    """Return each variant's throughput over one stock thread."""

    def timer(side, threads, is_locked=False):
        return lambda: side.submit(time_threads, name, threads, is_locked).result()

    number_of_rounds, _ = ROUNDS_AND_REPEATS[name]
    with processes(name, count) as (in_processes, workers):
        variants = {
            "one thread": timer(stock, 1),
            "stock": timer(stock, count),
            "one lock": timer(stock, count, is_locked=True),
            "ftsafe": timer(shimmed, count),
            "frozen": timer(frozen, count),
            "processes": in_processes,
        }
        number_of_rounds = number_of_rounds if count > 1 else 11  # only the plot needs these
        orders = [random.Random(seed).sample(list(variants), len(variants)) for seed in range(number_of_rounds)]
        rounds = [{variant: variants[variant]() for variant in order} for order in orders]
        threads_mib = shimmed.submit(memory_mib, "RssAnon").result()
        processes_mib = sum(memory_mib("RssAnon", worker.pid) for worker in workers)

    def speed(variant, against):
        return estimate(times[against] / times[variant] for times in rounds)

    speeds, label = {variant: count * speed(variant, "one thread") for variant in VARIANTS}, f"{name}, {count} at once"
    for variant in VARIANTS:
        report(f"{label}: {variant}, over one thread", f"{speeds[variant]:.2f}x")
    if count > 1:
        report(f"{label}: ftsafe of stock unlocked", f"{speed('ftsafe', 'stock'):.1%}", ">= 99%")
        report(f"{label}: ftsafe of processes", f"{speed('ftsafe', 'processes'):.1%}")
        report(f"{label}: frozen of processes", f"{speed('frozen', 'processes'):.1%}", TARGETS.get(name, ""))
        report(f"{label}: stock of processes", f"{speed('stock', 'processes'):.1%}")
        report(f"{label}: private MiB of threads / processes", f"{threads_mib:.0f} / {processes_mib:.0f}")
    return speeds


def one_thread(name, pairs=3):
    """Several processes a side, because where one's code and heap happen to lie moves its speed by a few percent."""
    with ExitStack() as stack:
        sides = [stack.enter_context(side(is_shimmed)) for _ in range(pairs) for is_shimmed in (False, True)]
        ratios = []
        for seed in range(ROUNDS_AND_REPEATS[name][0]):
            order = random.Random(seed).sample(sides, len(sides))
            times = {each: each.submit(time_threads, name, 1, False).result() for each in order}
            ratios += [times[shimmed] / times[stock] for stock, shimmed in zip(sides[::2], sides[1::2], strict=True)]
    report(f"{name}, one thread: time that ftsafe adds", f"{estimate(ratios) - 1:+.1%}")


def side(is_shimmed):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), ftsafe.install if is_shimmed else None)


def draw(results):
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ftsafe"})
    figure, panels = pyplot.subplots(1, len(results), figsize=(10, 3.2), sharey=True, layout="constrained")
    for panel, (name, by_count) in zip(panels, results.items(), strict=True):
        for variant, marker in zip(VARIANTS, "s^o*D", strict=True):
            points = [speeds[variant] for speeds in by_count]
            errors = [[each.median - each.low for each in points], [each.high - each.median for each in points]]
            panel.errorbar(COUNTS, [each.median for each in points], errors, marker=marker, capsize=3, label=variant)
        panel.set(title=f"{name} ({DEVICE})", xlabel="threads or processes", xticks=COUNTS)
    panels[0].set_ylabel("throughput over one stock thread")
    panels[0].legend()
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    results = {}
    for name in ROUNDS_AND_REPEATS:
        if not sys.argv[1:] or name.startswith(sys.argv[1]):
            with side(is_shimmed=False) as stock, side(is_shimmed=True) as shimmed, side(is_shimmed=True) as frozen:
                frozen.submit(freeze, name).result()
                results[name] = [compare(name, stock, shimmed, frozen, count) for count in COUNTS]
            if name.startswith("tiny"):
                one_thread(name)
    if len(results) == len(ROUNDS_AND_REPEATS):
        draw(results)
