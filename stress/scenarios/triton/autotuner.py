"""An autotuned kernel tunes twice, with another thread's arguments. A stand-in plays the kernel."""

from threading import Thread
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    others, tunings = list[Thread](), list[int]()

    class Kernel:
        fn = staticmethod(lambda size, block: None)

        def run(self, size: int, block: int, **options: Any) -> tuple[int, int]:
            return size, block

    def benchmark(call: Any, quantiles: Any) -> list[float]:
        if not others:  # one call with the key that is being tuned, and one with a cached key
            others.append(Thread())
            others[:] = [trial.interject(lambda: launch(64)), trial.interject(lambda: launch(1))]
        call()
        return [1.0] * 3

    def launch(size: int) -> None:
        trial.expect_equal(tuner.run(size), (size, 1), "the kernel was launched wrongly")

    def note_size(arguments: Any, reset_only: bool = False) -> None:
        tunings.append(arguments["size"])

    configs = [triton.Config({"block": block}) for block in (1, 2)]
    tuner = Autotuner(Kernel(), ["size", "block"], configs, ["size"], None, None, note_size, do_bench=benchmark)
    tuner.cache[(1,)] = configs[0]
    launch(64)
    for other in others:
        other.join()
    trial.expect_equal(tunings, [64] * 3, "a key was tuned twice, or with another call's arguments")
