"""Importing triton turns the GIL back on, and without the GIL two threads in its compiler corrupt its tables."""

import sys
from threading import Thread
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._gil import check_import


def scenario(trial: Trial) -> None:
    check_import(trial, "triton")

    inside, others = list[int](), list[Thread]()

    def first_step(target: Any) -> Any:
        trial.expect(not inside, "two threads were in the compiler at once")
        inside.append(1)
        if not others:
            others.append(Thread())
            others[0] = trial.interject(begin_to_compile)
        inside.pop()
        raise NotImplementedError

    def begin_to_compile() -> None:
        try:
            triton.compile("kernel.ttir", target=GPUTarget("cuda", 80, 32))
        except NotImplementedError:
            return

    with mock.patch.object(sys.modules["triton.compiler.compiler"], "make_backend", first_step):
        begin_to_compile()
        others[0].join()
