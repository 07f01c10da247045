"""Accelerator() empties os.environ for a moment, and two at once lose it for good."""

import os
from dataclasses import dataclass, field
from threading import Event

from accelerate import Accelerator
from accelerate.utils import KwargsHandler

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    os.environ["FTSAFE_CANARY"] = "alive"
    before = dict(os.environ)
    first_in, second_in, first_out = Event(), Event(), Event()

    def meet() -> str:
        """Runs while to_kwargs works out the defaults. The first thread leaves before the second."""
        if not first_in.is_set():
            first_in.set()
            second_in.wait()
        else:
            second_in.set()
            first_out.wait()
        return os.environ.get("FTSAFE_CANARY", "unset")

    @dataclass
    class Handler(KwargsHandler):
        canary: str = field(default_factory=meet)

    def convert() -> None:
        trial.expect_equal(Handler("alive").to_kwargs(), {"canary": "alive"}, "the defaults saw the environment")
        first_out.set()

    def look_then_convert() -> None:
        first_in.wait()
        trial.expect("FTSAFE_CANARY" in os.environ, "a bystander found the environment empty")
        convert()

    Accelerator(cpu=True)
    trial.together(convert, look_then_convert)
    trial.expect(dict(os.environ) == before, "the environment was lost for good")
    trial.hammer(lambda _: Accelerator(cpu=True))
    trial.expect(dict(os.environ) == before, "the environment was lost for good")
