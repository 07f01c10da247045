"""What ftsafe adds on one thread: in time, and in instructions where valgrind is installed.

A difference of 1% is below a shared machine's noise, so the instruction counts are the ones to trust. Arguments
choose the workloads that have them in their names.
"""

import gc
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from harness import report, shimmed_over_stock
from workloads import workloads

import ftsafe


def chosen():
    return [each for each in workloads() if not sys.argv[1:] or any(word in each.name for word in sys.argv[1:])]


def count_in_this_process(folder):
    """Runs under callgrind, which writes a file of counts each time `os.getppid` is called."""

    def instructions(workload, block):
        with block(), torch.no_grad():
            for _ in range(workload.repeats):
                workload.job()
            os.getppid()
            for _ in range(workload.repeats):
                workload.job()
            os.getppid()
        newest = max(Path(folder).glob("counts.*"), key=lambda file: int(file.suffix[1:]))
        return int(re.search(r"^(?:summary|totals): (\d+)", newest.read_text(), re.MULTILINE)[1])

    jobs = chosen()
    with ftsafe.patched():  # what happens only once is not overhead per call
        for workload in jobs:
            workload.job()
    gc.disable()
    subprocess.run(["callgrind_control", "-i", "on", str(os.getpid())], check=True, capture_output=True)
    for workload in jobs:
        stock = instructions(workload, nullcontext)
        ratio = instructions(workload, ftsafe.patched) / stock
        report(f"one thread, {workload.name}, instructions", f"{ratio - 1:+.2%}", f"<= {workload.target_percent}%")
        for count, shim in enumerate(workload.costliest, 1):
            ratio = instructions(workload, partial(ftsafe.patched, skip=workload.costliest[:count])) / stock
            report(f"  without {shim}{' too' * (count > 1)}", f"{ratio - 1:+.2%}")
    os._exit(0)


def main():
    for workload in chosen():
        ratio = shimmed_over_stock([workload.job], workload.repeats, 15)
        report(f"one thread, {workload.name}, time", f"{ratio - 1:+.1%}", f"<= {workload.target_percent}%")
    if not shutil.which("valgrind"):
        print("Install valgrind for instruction counts.")
        return
    with tempfile.TemporaryDirectory() as folder:
        callgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", "--dump-before=getppid"]
        subprocess.run(
            [*callgrind, f"--callgrind-out-file={folder}/counts", sys.executable, *sys.argv],
            env={**os.environ, "COUNTS": folder},
            check=True,
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    count_in_this_process(os.environ["COUNTS"]) if "COUNTS" in os.environ else main()
