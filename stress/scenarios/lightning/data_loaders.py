"""Two trainers ask for their data at once, and DataLoader stays wrapped."""

from typing import Any

from lightning.fabric.utilities.data import _replace_dunder_methods
from torch.utils.data import DataLoader

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    before = DataLoader.__init__

    def is_noted() -> None:
        trial.expect(hasattr(DataLoader([0]), "__pl_saved_args"), "a trainer's loader was made without the wrappers")

    def asking() -> Any:
        return _replace_dunder_methods(DataLoader, "dataset")

    with trial.beside(asking, is_noted):

        class Newer(DataLoader[int]):
            def __init__(self, rows: Any) -> None:
                super().__init__(rows, batch_size=1)

        with asking():
            noted = getattr(Newer([0]), "__pl_saved_arg_names", ())
            trial.expect_equal(noted, ("rows",), "a class that is newer than the first block was not wrapped")
    trial.expect(DataLoader.__init__ is before, "DataLoader.__init__ stays wrapped")
