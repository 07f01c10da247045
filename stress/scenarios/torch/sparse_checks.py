"""torch.load checks another thread's sparse tensors, so a sound file is refused and a damaged one accepted."""

from threading import Thread
from typing import Any

import torch

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    out_of_range = torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False)
    torch.save([out_of_range, torch.zeros(100)], trial.folder / "damaged.pt")
    torch.save(torch.ones(1), trial.folder / "sound.pt")
    others: list[Thread] = []

    def place(storage: Any, location: str) -> Any:
        if storage.nbytes() == 400:  # the sparse tensor has been read, and not yet checked
            others.append(trial.interject(lambda: torch.load(trial.folder / "sound.pt")))
        return storage

    with torch.sparse.check_sparse_tensor_invariants():
        try:
            torch.load(trial.folder / "damaged.pt", place)
            trial.expect(False, "a damaged file was accepted")
        except RuntimeError as error:
            trial.expect("inconsistent" in str(error), f"a damaged file gave another error: {error}")
        for other in others:
            other.join()
