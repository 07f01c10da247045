"""Overlapping patch_environment or clear_environment blocks see each other's values and never restore them."""

import os

from accelerate.utils import clear_environment, patch_environment

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    os.environ["FTSAFE_CANARY"] = "alive"
    before = dict(os.environ)

    trial.crossed(
        lambda: patch_environment(colour="red"),
        lambda: patch_environment(colour="blue"),
        lambda: trial.expect(os.environ.get("COLOUR") == "red", "a block saw another thread's value"),
        lambda: trial.expect(os.environ.get("COLOUR") == "blue", "a block lost its value"),
    )
    trial.expect(dict(os.environ) == before, "a variable was left set")

    trial.crossed(clear_environment, clear_environment)
    trial.expect("FTSAFE_CANARY" in os.environ, "the environment was lost for good")
