"""What sharing a tokenizer or a model costs on one thread, and how it scales on two.

Stock and shimmed rounds alternate in one process, and each figure is the median of the rounds' ratios.
"""

import gc
import os
import statistics
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import torch
import transformers

import ftsafe
from ftsafe.shims.catalogue.sharing import SHIMS
from ftsafe.stress.models import tiny_llama, token_ids

SMOL, MINI = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = "Threads that share a tokenizer should each get the options that they asked for."
shimmed = partial(ftsafe.patched, only=[shim.name for shim in SHIMS])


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
            return time.perf_counter() - began

    with ThreadPoolExecutor(len(jobs)) as pool:
        return max(pool.map(repeat, jobs))


def shimmed_over_stock(jobs, repeats, rounds):
    ratios = []
    for number in range(rounds):
        times = {}
        for side in (nullcontext, shimmed)[:: 1 if number % 2 else -1]:
            with side():
                times[side] = seconds(jobs, repeats)
        ratios.append(times[shimmed] / times[nullcontext])
    return statistics.median(ratios)


def report(what, figure, target):
    print(f"{what:58} {figure:>9}   target: {target}", flush=True)


def one_thread(what, job, repeats, rounds, percent):
    report(
        f"one thread, {what}, over stock", f"{shimmed_over_stock([job], repeats, rounds) - 1:+.1%}", f"<= {percent}%"
    )


def two_threads(what, job, repeats, rounds):
    report(f"two threads, {what}, of stock", f"{1 / shimmed_over_stock([job, job], repeats, rounds):.1%}", ">= 97%")


def training_step(model, ids):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    @torch.enable_grad()
    def step():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def tokenizer_scaling(tokenizer):
    texts = [SENTENCE * 4] * 8
    jobs = [
        lambda: tokenizer(texts, truncation=True, max_length=60),
        lambda: tokenizer(texts, padding="max_length", max_length=90),
    ]
    with shimmed():
        ratios = [sum(seconds([job], 30) for job in jobs) / seconds(jobs, 30) for _ in range(9)]
    report("mixed-option tokenizer, two threads over one", f"{statistics.median(ratios):.2f}x", ">= 1.5x")


def replica_cost(model):
    def make(is_traced):
        if is_traced:
            tracemalloc.start()
        began = time.perf_counter()
        replicas.get()
        cost = time.perf_counter() - began
        if is_traced:
            gc.collect()  # a free-threaded build frees some memory only at a collection
            cost = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return cost

    def on_a_new_thread(is_traced):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(make, is_traced).result()

    replicas = ftsafe.per_thread(model)
    duration = statistics.median(on_a_new_thread(False) for _ in range(9))
    size = on_a_new_thread(True) + sum(buffer.nbytes for buffer in model.buffers())
    report("a replica of SmolLM2, time", f"{duration * 1e3:.0f} ms", "<= 50 ms")
    report("a replica of SmolLM2, memory", f"{size / 1e6:.2f} MB", "<= 2 MB")


def main():
    torch.set_num_threads(1)
    tiny, ids = tiny_llama(), token_ids(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINI)
    mini = transformers.AutoModel.from_pretrained(MINI)
    smol = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)

    def encode():
        return mini(**tokenizer(SENTENCE, return_tensors="pt"))

    def generate():
        return smol.generate(ids, min_new_tokens=2, max_new_tokens=2, do_sample=False)

    one_thread("a tiny Llama forward", lambda: tiny(ids), 50, 21, 3)
    one_thread("a tokenizer call", lambda: tokenizer(SENTENCE), 500, 21, 3)
    one_thread("MiniLM encode", encode, 5, 15, 1)
    one_thread("SmolLM2 generate", generate, 1, 7, 1)
    one_thread("a training step", training_step(tiny_llama(hidden_size=256).train(), token_ids(0, 64)), 5, 15, 1)
    two_threads("tiny Llama forwards", lambda: tiny(ids), 50, 15)
    two_threads("MiniLM encodes", encode, 5, 15)
    tokenizer_scaling(tokenizer)
    replica_cost(smol)


if __name__ == "__main__":
    main()
