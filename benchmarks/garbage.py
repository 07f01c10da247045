"""What gc_paused saves and what it only defers, while a large plan is unpickled; and what collect merges."""

import gc
import pickle
import statistics
import threading
import time
from contextlib import nullcontext

from harness import report  # imports torch, which makes the heap realistic

import ftsafe


class Item:
    """Shaped like an entry of a distributed checkpoint's plan."""

    def __init__(self, number):
        self.name, self.chunks = f"layer.{number}", [{"offsets": [number, 0], "sizes": [1, 1]}]


def timed(function):
    start = time.perf_counter()
    result = function()
    return result, 1e3 * (time.perf_counter() - start)


def unpickle(data, block):
    """Return milliseconds: loading, of those in collections, and the next collection after the block."""
    marks = []

    def mark(phase, info):
        marks.append(time.perf_counter())

    gc.collect()
    with block():
        gc.callbacks.append(mark)
        _plan, loading = timed(lambda: pickle.loads(data))
        gc.callbacks.remove(mark)
        _, afterwards = timed(gc.collect)
    return loading, 1e3 * (sum(marks[1::2]) - sum(marks[::2])), afterwards


def pausing():
    data = pickle.dumps([Item(number) for number in range(200_000)])
    runs = {nullcontext: [], ftsafe.gc_paused: []}
    for _ in range(5):
        for block, figures in runs.items():
            figures.append(unpickle(data, block))
    for label, figures in zip(("collector on", "gc_paused"), runs.values(), strict=True):
        loading, stopped, afterwards = map(statistics.median, zip(*figures, strict=True))
        report(f"unpickling a plan, {label}: ms in all / in collections", f"{loading:.0f} / {stopped:.0f}")
        report(f"unpickling a plan, {label}: the next full collection", f"{afterwards:.0f} ms")


def merging(callers=32):
    start = threading.Barrier(callers)
    threads = [threading.Thread(target=lambda: (start.wait(), ftsafe.collect())) for _ in range(callers)]
    before = gc.get_stats()[2]["collections"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    report(f"collect from {callers} threads at once, collections run", gc.get_stats()[2]["collections"] - before)


if __name__ == "__main__":
    pausing()
    merging()
