"""A Tensor subclass whose constructor copies must get its own class, with the copy gate on or off."""

import warnings

import numpy
import torch

import ftsafe
from ftsafe.stress import Trial

SHIMS = ["torch.device_copies"]


class Labelled(torch.Tensor):
    pass


def scenario(trial: Trial) -> None:
    device, doubles = trial.device(), numpy.arange(3.0)
    # A constructor makes its tensor on the default type's device, and the simulated one cannot be that.
    home, default_type = (
        (device, "torch.cuda.FloatTensor") if device.startswith("cuda") else ("cpu", "torch.FloatTensor")
    )
    warnings.filterwarnings("ignore", ".*set_default_tensor_type")
    for _ in ("off", "on"):
        moved = Labelled(doubles).to(device)
        torch.set_default_tensor_type(default_type)
        made = [moved, Labelled(doubles), Labelled([0, 1, 2]), Labelled(torch.arange(3.0))]
        torch.set_default_tensor_type("torch.FloatTensor")
        for each in made:
            trial.expect_equal((type(each), each.tolist()), (Labelled, [0, 1, 2]), "the constructor went wrong")
        with trial.opt_in(lambda: ftsafe.device_lock(device)), trial.opt_in(lambda: ftsafe.device_lock(home)):
            pass
