"""How a shared tokenizer scales on two threads, and what a replica costs."""

import gc
import statistics
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from harness import MINI, SENTENCE, SMOL, median_ratio, report, seconds

import ftsafe


def tokenizer_scaling(tokenizer):
    texts = [SENTENCE * 4] * 8
    jobs = [
        lambda: tokenizer(texts, truncation=True, max_length=60),
        lambda: tokenizer(texts, padding="max_length", max_length=90),
    ]
    speedup = median_ratio(lambda: sum(seconds([job], 100) for job in jobs), lambda: seconds(jobs, 100), 15)
    report("mixed-option tokenizer, two threads over one", f"{speedup:.2f}x", ">= 1.5x")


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


with ftsafe.patched():
    tokenizer_scaling(transformers.AutoTokenizer.from_pretrained(MINI))
    replica_cost(transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))
