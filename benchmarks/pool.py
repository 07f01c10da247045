"""DevicePool against ThreadPoolExecutor: cost per task, and peak memory under a byte budget."""

import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import ftsafe

MIB = 1 << 20
TASK_MIB, BUDGET_MIB = 64, 128


def nothing():
    pass


def round_trip(pool, count=2000):
    for _ in range(count):
        pool.submit(nothing).result()
    return count


def batch(pool, count=5000):
    for future in [pool.submit(nothing) for _ in range(count)]:
        future.result()
    return count


def cost_per_task(workers):
    with ThreadPoolExecutor(workers) as stock, ftsafe.DevicePool({"cpu": workers}) as ours:
        for workload in (round_trip, batch):
            seconds = {stock: [], ours: []}
            for _ in range(15):
                for pool in (stock, ours):
                    start = time.perf_counter()
                    count = workload(pool)
                    seconds[pool].append((time.perf_counter() - start) / count)
            theirs, mine = (statistics.median(seconds[pool]) * 1e6 for pool in (stock, ours))
            print(
                f"pool {workload.__name__.replace('_', ' ')}, {workers} worker(s): {mine / theirs:.2f}x"
                f" ThreadPoolExecutor ({mine:.1f} us against {theirs:.1f}), target at most 1.0x, aim 0.8x"
            )


def resident_mib(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def slower_than_the_submitter(tensor):
    threading.Event().wait(0.06)
    return float(tensor[0])


def print_peak_growth(count, max_bytes):
    """Run in a process of its own, because the peak never comes down."""
    with ftsafe.DevicePool({"cpu": 2}, max_bytes=max_bytes) as pool:
        pool.submit(slower_than_the_submitter, torch.ones(1)).result()
        before = resident_mib("VmRSS")
        for _ in range(count):
            pool.submit(slower_than_the_submitter, torch.ones(TASK_MIB * MIB // 4))
    print(resident_mib("VmHWM") - before)


def peak_memory():
    for count in (20, 200):
        growth = float(subprocess.check_output([sys.executable, __file__, str(count)]))
        print(
            f"pool peak memory, {count} tasks of {TASK_MIB} MiB under a {BUDGET_MIB} MiB budget: +{growth:.0f} MiB,"
            f" target at most {BUDGET_MIB + TASK_MIB} MiB (the budget and one task)"
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_peak_growth(int(sys.argv[1]), BUDGET_MIB * MIB)
    else:
        cost_per_task(workers=1)
        cost_per_task(workers=4)
        peak_memory()
