"""A Trainer that draws no random number, so that its weights show only what accelerate's state did to it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments


class Regression(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((1, 2), 0.1))

    def forward(self, x: Any, labels: Any) -> dict[str, Any]:
        return {"loss": (torch.nn.functional.linear(x, self.weight) - labels).square().mean()}


ROWS = [{"x": torch.tensor([1.1, 2.3]), "labels": torch.tensor([3.0])}] * 8


def arguments(folder: Path, **options: Any) -> Any:
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    small = {"use_cpu": True, "max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 0.1}
    return TrainingArguments(str(folder), **(quiet | small | options))


def trainer(args: Any, kind: Any = Trainer, **events: Callable[[], object]) -> Any:
    """`events` are named as a callback's methods."""
    callback = TrainerCallback()
    for name, event in events.items():
        setattr(callback, name, lambda *_, event=event, **__: (event(), None)[1])
    made = kind(Regression(), args, train_dataset=ROWS, eval_dataset=ROWS, callbacks=[callback])
    made.remove_callback(PrinterCallback)
    return made


def outcome(made: Any) -> tuple[list[float], float]:
    made.train()
    return made.model.weight.tolist(), made.evaluate()["eval_loss"]
