"""Two saves of one adapter at once leave its config in inference mode."""

from threading import Event
from typing import Any
from unittest import mock

import peft
import torch

from ftsafe.stress import Trial
from ftsafe.stress.trial import PATIENCE


def scenario(trial: Trial) -> None:
    config = peft.LoraConfig(target_modules=["0"])
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config)
    write = peft.LoraConfig.save_pretrained
    first_writes, second_writes, first_done = Event(), Event(), Event()

    def write_crossed(*args: Any, **kwargs: Any) -> None:
        if first_writes.is_set():
            second_writes.set()
            first_done.wait()
        else:
            first_writes.set()
            second_writes.wait(PATIENCE)
        write(*args, **kwargs)

    def first() -> None:
        try:
            model.save_pretrained(trial.folder / "first")
        finally:
            first_writes.set()
            first_done.set()

    def second() -> None:
        first_writes.wait()
        model.save_pretrained(trial.folder / "second")

    with mock.patch.object(peft.LoraConfig, "save_pretrained", write_crossed):
        trial.together(first, second)
    trial.expect(not config.inference_mode, "a model in training was left with inference_mode=True")
    for name in ("first", "second"):
        trial.expect(peft.LoraConfig.from_pretrained(trial.folder / name).inference_mode, "the saved config differs")
