"""Two threads' Accelerators share one accumulation state, so each steps at the other's moments."""

import threading
from functools import partial

from accelerate import Accelerator

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    both = threading.Barrier(2)

    def train(steps: int) -> None:
        accelerator, synced = Accelerator(cpu=True, gradient_accumulation_steps=steps), []
        for _ in range(6):
            both.wait()
            with accelerator.accumulate():
                both.wait()
                synced.append(accelerator.sync_gradients)
        trial.expect_equal(synced, [step % steps == 0 for step in range(1, 7)], "a run stepped at another's moments")

    trial.together(partial(train, 2), partial(train, 3))
