"""Two threads on one model under ftsafe, against stock, stock under one lock, and two processes."""

import multiprocessing
import random
import statistics
import threading
import time

import torch
import transformers
from harness import MINI, SENTENCE, SMOL, memory_mib, report, timer

import ftsafe
from ftsafe.stress.models import tiny_llama, token_ids

ROUNDS = 101  # many short ones, because a shared machine's speed drifts within a second
REPEATS = {"tiny Llama forwards": 60, "MiniLM encodes": 8, "SmolLM2 generate": 1}


def make_job(name):
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    ids = token_ids(0)
    if name.startswith("tiny"):
        tiny = tiny_llama()
        return lambda: tiny(ids)
    if name.startswith("MiniLM"):
        tokenizer, mini = transformers.AutoTokenizer.from_pretrained(MINI), transformers.AutoModel.from_pretrained(MINI)
        return lambda: mini(**tokenizer(SENTENCE, return_tensors="pt"))
    smol = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return lambda: smol.generate(ids, min_new_tokens=4, max_new_tokens=4, do_sample=False)


@torch.no_grad()
def serve(name, signal):
    job = make_job(name)
    while True:
        job()
        signal.wait()
        for _ in range(REPEATS[name]):
            job()
        signal.wait()
        signal.wait()


def compare(name):
    job, repeats, lock = make_job(name), REPEATS[name], threading.Lock()

    def locked_job():
        with lock:
            job()

    timer([job, job], repeats, ftsafe.patched)()
    threads_mib = memory_mib("Pss")  # before other processes share this one's libraries
    context = multiprocessing.get_context("spawn")
    signal = context.Barrier(3)
    workers = [context.Process(target=serve, args=(name, signal), daemon=True) for _ in range(2)]
    for worker in workers:
        worker.start()
    is_waiting_to_warm_up = False

    def in_processes():
        nonlocal is_waiting_to_warm_up
        if is_waiting_to_warm_up:
            signal.wait()
        signal.wait()
        began = time.perf_counter()
        signal.wait()
        is_waiting_to_warm_up = True
        return time.perf_counter() - began

    in_processes()
    variants = {
        "one thread": timer([job], repeats),
        "stock": timer([job, job], repeats),
        "one lock": timer([locked_job, locked_job], repeats),
        "ftsafe": timer([job, job], repeats, ftsafe.patched),
        "processes": in_processes,
    }
    orders = [random.Random(seed).sample(list(variants), len(variants)) for seed in range(ROUNDS)]
    rounds = [{variant: variants[variant]() for variant in order} for order in orders]
    processes_mib = sum(memory_mib("Pss", worker.pid) for worker in workers)
    for worker in workers:
        worker.terminate()

    def speed(variant, against):
        return statistics.median(times[against] / times[variant] for times in rounds)

    for variant in ("stock", "one lock", "ftsafe", "processes"):
        report(f"{name}: {variant}, two over one thread", f"{2 * speed(variant, 'one thread'):.2f}x")
    report(f"{name}: ftsafe of stock unlocked", f"{speed('ftsafe', 'stock'):.1%}", ">= 97%")
    report(f"{name}: ftsafe of two processes", f"{speed('ftsafe', 'processes'):.1%}", ">= 95%")
    report(f"{name}: MiB (PSS) of two threads / two processes", f"{threads_mib:.0f} / {processes_mib:.0f}")


if __name__ == "__main__":
    for name in REPEATS:
        compare(name)
