"""Overlapping blocks of BOFT's patch_environment leave the compiler variables set."""

import os
from functools import partial

from peft.tuners.boft import layer

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    if not hasattr(layer, "patch_environment"):
        trial.skip("this peft has no patch_environment")
    os.environ["CC"] = "clang"
    block = partial(layer.patch_environment, CC="gcc")

    def look() -> None:
        trial.expect(os.environ["CC"] == "gcc", "a block lost its value")

    trial.crossed(block, block, look, look)
    trial.expect(os.environ["CC"] == "clang", "CC was left changed")
