"""`release_memory` frees none of its caller's garbage while another thread is collecting."""

import threading
import weakref

from accelerate.utils import release_memory

from ftsafe.stress.trial import PATIENCE, Trial


class Cycle:
    def __init__(self) -> None:
        self.itself = self


def scenario(trial: Trial) -> None:
    collecting, released = threading.Event(), threading.Event()

    class SlowToFinalize(Cycle):
        def __del__(self) -> None:
            collecting.set()
            released.wait(PATIENCE)

    def first() -> None:
        SlowToFinalize()
        release_memory()
        trial.expect(collecting.is_set(), "the first caller's garbage survived release_memory")
        collecting.set()

    def second() -> None:
        collecting.wait()
        garbage = weakref.ref(Cycle())
        release_memory()
        trial.expect(garbage() is None, "the caller's garbage survived release_memory")
        released.set()

    trial.together(first, second)
