"""What the race detector costs. `detector.py memory [SECONDS]` serves requests for that long, 600 by default."""

import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness import median_ratio, memory_mib, report, timer

import ftsafe
from ftsafe.diagnose.detector.session import watching
from ftsafe.stress.models import tiny_llama, token_ids

SAMPLES = 10


@contextmanager
def detecting():
    found = []
    with watching(found.append, found.append):
        yield
    if found:
        sys.exit(f"A correct program was flagged: {found[0]}")


def speed(model, ids):
    def generate():
        return model.generate(ids, min_new_tokens=16, max_new_tokens=16, do_sample=False)

    def forward_under_a_lock():  # the worst case: after each release, every layer's read is recorded anew
        with threading.Lock():
            return model(ids)

    for what, job, repeats, target in (
        ("a tiny Llama's generate", generate, 10, "1.5x"),
        ("its forward, each under a lock", forward_under_a_lock, 100, ""),
    ):
        ratio = median_ratio(timer([job], repeats, detecting), timer([job], repeats), 7)
        report(f"{what}, watched over unwatched", f"{ratio:.2f}x", target)


def memory(model, ids, seconds):
    """Each round makes what the detector has to remember: threads, jobs, locks, configs, layers and stores."""
    figures, rounds = [], 0

    def handle(length):
        with lock:
            model.generation_config.max_new_tokens = length
            model.lm_head.load_state_dict(tiny_llama(num_hidden_layers=1).lm_head.state_dict())
            return model.generate(ids, do_sample=True)

    with detecting(), ThreadPoolExecutor(4) as pool:
        lock, began = threading.Lock(), time.monotonic()  # the detector cannot see a lock that is older than it
        for sample in range(1, SAMPLES + 1):
            while time.monotonic() < began + seconds * sample / SAMPLES:
                (thread := threading.Thread(target=handle, args=[1])).start()
                list(pool.map(handle, [1, 2, 3]))
                thread.join()
                rounds += 1
            gc.collect()  # a free-threaded collector waits until memory has grown by a tenth
            figures.append(memory_mib("VmRSS"))
            report(f"memory after {time.monotonic() - began:.0f} s and {4 * rounds} requests", f"{figures[-1]:.1f} MiB")
    report("growth over the second half", f"{figures[-1] - figures[SAMPLES // 2 - 1]:.1f} MiB", "none")


if __name__ == "__main__":
    with ftsafe.patched():
        if sys.argv[1:2] == ["memory"]:
            memory(tiny_llama(), token_ids(0), float(sys.argv[2]) if sys.argv[2:] else 600)
        else:
            speed(tiny_llama(), token_ids(0))
