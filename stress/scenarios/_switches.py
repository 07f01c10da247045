"""The oracle for a block that switches something on."""

from collections.abc import Callable

from ftsafe.stress import Trial
from ftsafe.stress.trial import Block


def check_switch(trial: Trial, block: Block, is_on: Callable[[], object], effect: str) -> None:
    """A switch must be on for its owner and off for a bystander, and end off when two blocks cross."""

    def owner_view() -> None:
        trial.expect(is_on(), f"the owner of a block did not get {effect}")

    with trial.beside(block, owner_view):
        trial.expect(not is_on(), f"a bystander got {effect}")
    trial.crossed(block, block, owner_view, owner_view)
    trial.expect(not is_on(), f"after both blocks, every thread still gets {effect}")
