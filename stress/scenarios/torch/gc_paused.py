"""Overlapping sections that each disable and restore the garbage collector turn it on early, or leave it off."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import ftsafe
from ftsafe.stress.trial import Trial

SHIMS: list[str] = []


@contextmanager
def disabled_and_restored() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        (gc.enable if was_enabled else gc.disable)()


def scenario(trial: Trial) -> None:
    def section() -> AbstractContextManager[None]:
        return trial.opt_in(ftsafe.gc_paused, disabled_and_restored)

    def view() -> None:
        trial.expect(not gc.isenabled(), "the collector was on inside a section")

    gc.enable()
    trial.crossed(section, section, view, view)
    trial.expect(gc.isenabled(), "the collector stayed off after the last section")
