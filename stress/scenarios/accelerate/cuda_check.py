"""is_cuda_available() from two threads raises KeyError: 'PYTORCH_NVML_BASED_CUDA_CHECK'."""

import os
import sys
from threading import Event
from types import FrameType
from unittest import mock

import torch
from accelerate.utils import is_cuda_available

from ftsafe.stress import Trial

SWITCH = "PYTORCH_NVML_BASED_CUDA_CHECK"


def scenario(trial: Trial) -> None:
    os.environ.pop(SWITCH, None)
    alone, ask_torch = is_cuda_available(), torch.cuda.is_available
    first_in, second_looked, first_out = Event(), Event(), Event()
    bystander_saw = []

    def ask_torch_slowly() -> object:
        first_in.set()
        second_looked.wait()
        return ask_torch()

    def first() -> None:
        trial.attempt(lambda: trial.expect_equal(is_cuda_available(), alone, "another answer than alone"))
        first_out.set()

    def pause_after_looking(frame: FrameType, event: str, _: object) -> None:
        """Hold this thread between `SWITCH in os.environ` and `os.environ[SWITCH]`, until the first has left."""
        if event == "return" and frame.f_code.co_name == "__contains__" and frame.f_locals.get("key") == SWITCH:
            second_looked.set()
            first_out.wait()

    def second() -> None:
        first_in.wait()
        bystander_saw.append(os.environ.get(SWITCH))
        sys.setprofile(pause_after_looking)
        trial.expect_equal(is_cuda_available(), alone, "another answer than alone")

    with mock.patch("torch.cuda.is_available", ask_torch_slowly):
        trial.together(first, second)
    trial.expect(bystander_saw == [None], "a bystander's CUDA check was switched to NVML")
    trial.expect(SWITCH not in os.environ, "the variable was left set")
