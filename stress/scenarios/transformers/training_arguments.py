"""Making TrainingArguments empties accelerate's state while another thread's TrainingArguments reads it."""

from threading import Event
from typing import Any
from unittest import mock

import accelerate
from transformers import TrainingArguments, training_args

from ftsafe.stress import Trial
from ftsafe.stress.trial import PATIENCE


def scenario(trial: Trial) -> None:
    first_built, second_reset, first_done = Event(), Event(), Event()

    def build_state(**options: Any) -> Any:
        if first_built.is_set():
            second_reset.set()
            first_done.wait()
        state = accelerate.PartialState(**options)
        if not first_built.is_set():
            first_built.set()
            second_reset.wait(PATIENCE)
        return state

    def make_arguments() -> None:
        arguments = TrainingArguments(str(trial.folder), use_cpu=True, report_to=[])
        trial.expect(arguments.device.type == "cpu", "the arguments got another device")

    def first() -> None:
        try:
            make_arguments()
        finally:
            first_built.set()
            first_done.set()

    def second() -> None:
        first_built.wait()
        make_arguments()

    with mock.patch.object(training_args, "PartialState", mock.Mock(accelerate.PartialState, side_effect=build_state)):
        trial.together(first, second)
