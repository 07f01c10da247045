"""A function compiled on the main thread segfaults on a worker thread, where torch was built for another 3.14t."""

import sys
import warnings
from threading import Event, Thread

import torch
import torch._dynamo

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    if sys.version_info < (3, 14) or "t" not in sys.abiflags:
        trial.skip("needs free-threaded Python 3.14 or later")
    warnings.simplefilter("ignore")
    x, done = torch.ones(2), Event()
    compiled = torch.compile(lambda value: value + 1, backend="eager", fullgraph=True)
    compiled(x)
    for _ in range(200):  # each idle thread moves the next one's state in memory, and with it what lies past its end
        Thread(target=done.wait, daemon=True).start()
        trial.together(lambda: trial.expect_equal(compiled(x), x + 1, "the result is wrong"))
    done.set()
