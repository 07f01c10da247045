"""One side of one job, for `tools/clients.py`.

A job is a module with `set_up()`, which returns a function of a request's number, and `REQUESTS`. It may have
`all_of(work, threads)` to use a package's own threads. A `model` attribute on the function is asked about turns.
"""

import hashlib
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

name, side, result = sys.argv[1:]
if side == "ftsafe":
    import ftsafe.auto

    os.environ["FTSAFE_AUTO"] = "1"  # for the processes that the job starts
import torch  # noqa: E402

job = import_module(f"{name}_job")
THREADS, ROUNDS, ENOUGH_SECONDS = 4, 5, 2


def fingerprint(value):
    text = json.dumps(value, default=lambda array: array.tolist())
    return hashlib.sha256(text.encode()).hexdigest()


def on_a_pool(work, threads):
    def outcome(number):
        try:
            return work(number)
        except Exception as error:
            if threads == 1:
                raise
            return error

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(outcome, range(job.REQUESTS)))


def measure(threads):
    """The results are the first round's, on a cold model. The time is that of the quickest round."""
    torch.manual_seed(0)
    work, rounds = job.set_up(), []
    while len(rounds) < (1 if side == "detector" else ROUNDS) and sum(each[0] for each in rounds[1:]) < ENOUGH_SECONDS:
        began = time.perf_counter()
        outcomes = getattr(job, "all_of", on_a_pool)(work, threads)
        rounds.append((time.perf_counter() - began, outcomes))
    results = [repr(each)[:300] if isinstance(each, Exception) else fingerprint(each) for each in rounds[0][1]]
    return results, min(seconds for seconds, _ in rounds), getattr(work, "model", None)


report = {}
if side == "stock":
    report["serial"], report["serial_seconds"], _ = measure(1)
report["threads"], report["seconds"], model = measure(THREADS)
report["turns"] = list(ftsafe.takes_turns(model)) if side == "ftsafe" and model is not None else []
Path(result).write_text(json.dumps(report))
