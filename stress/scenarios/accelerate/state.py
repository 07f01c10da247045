"""A thread gets a half-built PartialState or AcceleratorState while another thread builds the first one."""

from threading import Thread
from typing import Any
from unittest import mock

from accelerate import Accelerator, PartialState

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    prepare_backend = PartialState._prepare_backend
    others: list[Thread] = []

    def use_state() -> None:
        trial.expect_equal(PartialState(cpu=True).num_processes, 1, "the state is half built")

    def use_accelerator() -> None:
        state = Accelerator(cpu=True).state
        trial.expect_equal((state.device.type, state.mixed_precision), ("cpu", "no"), "the state is half built")

    def let_others_in(*args: Any, **kwargs: Any) -> Any:
        if not others:
            others.append(trial.interject(use_state))
            others.append(trial.interject(use_accelerator))
        return prepare_backend(*args, **kwargs)

    with mock.patch.object(PartialState, "_prepare_backend", let_others_in):
        use_accelerator()
    for other in others:
        other.join()
