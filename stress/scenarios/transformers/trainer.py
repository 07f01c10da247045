"""Another thread's TrainingArguments empty accelerate's state under a Trainer, or its Trainer takes the state over."""

from functools import partial

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._trainers import arguments, outcome, trainer
from ftsafe.stress.trial import Job

SHIMS = ["transformers.trainer", "transformers.training_arguments", "accelerate.state"]


def scenario(trial: Trial) -> None:
    def run(steps: int, **events: Job) -> object:
        return outcome(trainer(arguments(trial.folder, gradient_accumulation_steps=steps), **events))

    alone = {steps: run(steps) for steps in (1, 2)}

    def check(steps: int, **events: Job) -> None:
        trial.expect_equal(run(steps, **events), alone[steps], "other weights than alone")

    for other in (partial(arguments, trial.folder), partial(check, 1)):
        for moment in ("on_init_end", "on_substep_end", "on_pre_optimizer_step"):
            trial.attempt(partial(check, 2, **{moment: partial(trial.together, other)}))
