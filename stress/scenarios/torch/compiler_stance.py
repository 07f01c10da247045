"""One thread's set_stance block stops other threads' functions from compiling, and crossed blocks leave it on."""

from contextlib import ExitStack
from typing import Any

import torch
from torch._dynamo import eval_frame

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    def skips_guards() -> Any:  # the one part of a stance that a worker thread can show on every build
        return eval_frame._stance.skip_guard_eval_unsafe

    def entered_later() -> ExitStack:
        (stack := ExitStack()).enter_context(torch.compiler.set_stance(skip_guard_eval_unsafe=True))
        return stack

    compiled = torch.compile(lambda x: (torch.compiler.is_dynamo_compiling(), x + 1), backend="eager")
    with trial.beside(lambda: torch.compiler.set_stance("force_eager")):
        trial.expect(compiled(torch.ones(1))[0], "a bystander's function ran uncompiled")
    for block in (lambda: torch.compiler.set_stance(skip_guard_eval_unsafe=True), entered_later):
        check_switch(trial, block, skips_guards, "the stance")
