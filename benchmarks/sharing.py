"""How a shared tokenizer scales on two threads, and what a replica costs."""

import gc
import statistics
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from timeit import timeit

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


def replica_cost(model, count=15):
    replicas, kept = ftsafe.per_thread(model), []

    def make_on_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(timeit, lambda: kept.append(replicas.get()), number=1).result()

    duration = statistics.median(make_on_a_new_thread() for _ in range(count))
    report("a replica of SmolLM2, time", f"{duration * 1e3:.0f} ms", "<= 50 ms")
    tracemalloc.start()
    for _ in range(count):
        make_on_a_new_thread()
    gc.collect()
    size = tracemalloc.get_traced_memory()[0] / count + sum(buffer.nbytes for buffer in model.buffers())
    tracemalloc.stop()
    report("a replica of SmolLM2, memory", f"{size / 1e6:.2f} MB", "<= 2 MB")


transformers.logging.disable_progress_bar()
with ftsafe.patched():
    tokenizer_scaling(transformers.AutoTokenizer.from_pretrained(MINI))
    replica_cost(transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))
