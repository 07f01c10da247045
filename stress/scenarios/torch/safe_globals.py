"""One thread's safe_globals lets other threads unpickle its classes, and the first block to end takes them from all."""

import pickle
from argparse import Namespace

import torch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    torch.save(Namespace(), trial.folder / "options.pt")

    def can_unpickle() -> bool:
        try:
            torch.load(trial.folder / "options.pt", weights_only=True)
        except pickle.UnpicklingError:
            return False
        return True

    check_switch(
        trial, lambda: torch.serialization.safe_globals([Namespace]), can_unpickle, "leave to unpickle a class"
    )
