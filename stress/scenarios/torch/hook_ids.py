"""Hooks registered at once, even on different modules, can get the same id."""

import sys
from threading import Thread
from types import FrameType

from torch import nn

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    ids: list[int] = []
    others: list[Thread] = []

    def register() -> None:
        ids.append(nn.Identity().register_forward_hook(print).id)

    def interject_once_the_id_is_taken(frame: FrameType, event: str, _: object) -> object:
        handle = frame.f_locals.get("self")
        if event == "line" and type(handle).__name__ == "RemovableHandle" and "id" in vars(handle) and not others:
            others.append(trial.interject(register))
        return interject_once_the_id_is_taken

    sys.settrace(interject_once_the_id_is_taken)  # type: ignore[arg-type]
    register()
    sys.settrace(None)
    others[0].join()
    trial.expect(len(set(ids)) == 2, "two hooks got one id")
