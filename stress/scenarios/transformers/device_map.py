"""One load turns off the check of the device map for every thread, and two that cross leave it off."""

from accelerate import dispatch_model
from torch import nn
from transformers.integrations import accelerate

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    if not hasattr(accelerate, "skip_device_map_check"):
        trial.skip("this version has no skip_device_map_check")

    def accepts_an_incomplete_map() -> bool:
        try:
            dispatch_model(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), {"0": "cpu"})
        except ValueError:
            return False
        return True

    check_switch(trial, accelerate.skip_device_map_check, accepts_an_incomplete_map, "an unchecked device map")
