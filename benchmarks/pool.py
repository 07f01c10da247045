"""DevicePool against ThreadPoolExecutor: cost per task, and peak memory under a byte budget."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from timeit import timeit

import torch
from harness import median_ratio, memory_mib, report

import ftsafe

MIB = 1 << 20
TASK_MIB, BUDGET_MIB = 64, 128


def nothing():
    pass


def round_trip(pool):
    for _ in range(2000):
        pool.submit(nothing).result()


def batch(pool):
    for future in [pool.submit(nothing) for _ in range(5000)]:
        future.result()


def cost_per_task(workers):
    with ThreadPoolExecutor(workers) as stock, ftsafe.DevicePool({"cpu": workers}) as ours:
        for workload in (round_trip, batch):
            ratio = median_ratio(*(partial(timeit, partial(workload, pool), number=1) for pool in (ours, stock)), 15)
            what = f"pool {workload.__name__.replace('_', ' ')}, {workers} worker(s), over ThreadPoolExecutor"
            report(what, f"{ratio:.2f}x", "<= 1.1x" if workload is round_trip else "")


def slower_than_the_submitter(tensor):
    threading.Event().wait(0.06)
    return float(tensor[0])


def print_peak_growth(count, max_bytes):
    """Run in a process of its own, because the peak never comes down."""
    with ftsafe.DevicePool({"cpu": 2}, max_bytes=max_bytes) as pool:
        pool.submit(slower_than_the_submitter, torch.ones(1)).result()
        before = memory_mib("VmRSS")
        for _ in range(count):
            pool.submit(slower_than_the_submitter, torch.ones(TASK_MIB * MIB // 4))
    print(memory_mib("VmHWM") - before)


def peak_memory():
    for count in (20, 200):
        growth = float(subprocess.check_output([sys.executable, __file__, str(count)]))
        what = f"pool peak memory, {count} tasks of {TASK_MIB} MiB, budget {BUDGET_MIB} MiB"
        report(what, f"{growth:+.0f} MiB", f"<= {BUDGET_MIB + TASK_MIB} MiB")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_peak_growth(int(sys.argv[1]), BUDGET_MIB * MIB)
    else:
        cost_per_task(workers=1)
        cost_per_task(workers=4)
        peak_memory()
