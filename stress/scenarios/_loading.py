"""Oracles that the loading scenarios share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event
from typing import Any

import torch
from torch import nn

from ftsafe.stress import Trial


def builds_on_meta() -> bool:
    return bool(nn.Linear(2, 2).weight.is_meta)


def skips_initialisation() -> bool:
    weight = torch.zeros(4, 4)
    nn.init.kaiming_uniform_(weight)
    return not weight.any()


@contextmanager
def loading_in_another_thread(trial: Trial, layer: type, load: Callable[[], object]) -> Iterator[None]:
    """Be the bystander while another thread's `load` is held in the constructor of its first `layer`."""
    building, resume = Event(), Event()
    construct = vars(layer)["__init__"]

    def construct_slowly(self: object, *args: Any, **kwargs: Any) -> None:
        if not building.is_set():
            building.set()
            resume.wait()
        construct(self, *args, **kwargs)

    layer.__init__ = construct_slowly  # type: ignore[misc]
    loader = trial.interject(load)
    try:
        trial.expect(building.wait(30), "the load never reached the constructor")
        yield
    finally:
        resume.set()
        loader.join()
        layer.__init__ = construct  # type: ignore[misc]
