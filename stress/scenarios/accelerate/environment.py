"""Every thread sees a patch_environment or clear_environment block, and overlapping blocks never restore."""

import os
import subprocess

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

    with trial.beside(lambda: patch_environment(colour="red")):
        trial.expect("COLOUR" not in os.environ, "a bystander saw a block")
        trial.expect(subprocess.call('test -z "$COLOUR"', shell=True) == 0, "a bystander's child saw a block")
    with trial.beside(clear_environment):
        os.environ["FTSAFE_NEWS"] = "kept"
    trial.expect(os.environ.pop("FTSAFE_NEWS", None), "what a bystander set during a block was lost")
