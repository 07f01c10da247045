"""Threads that first import modules in an import cycle get a half-initialised one. A stand-in plays torch's cycles."""

from importlib import import_module
from threading import Thread

import torch

from ftsafe.stress import Trial

# As in torch, the cycle works when it is entered from one end, which a single thread's first import ensures.
FIRST = "import torch; torch.meet(); NAME = 1; from torch.cycle_second import NAME as OTHER"
SECOND = "from torch.cycle_first import NAME as OTHER; NAME = 2"


def scenario(trial: Trial) -> None:
    (trial.folder / "cycle_first.py").write_text(FIRST)
    (trial.folder / "cycle_second.py").write_text(SECOND)
    torch.__path__.append(str(trial.folder))
    others: list[Thread] = []

    def meet() -> None:
        others.append(trial.interject(lambda: import_module("torch.cycle_second")))

    torch.meet = meet
    trial.expect(import_module("torch.cycle_first").OTHER == 2, "a module is half initialised")
    others[0].join()
