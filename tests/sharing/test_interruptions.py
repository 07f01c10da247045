"""A signal handler's exception, or Ctrl-C, may come between any two steps. It gets through, and leaves no lock held."""

import signal

import pytest

from ftsafe._process.interrupts import suppress
from support import EFFORT, run_program

pytestmark = pytest.mark.every_stack


class Alarm:
    def ring(self, number, frame):
        raise TimeoutError


@pytest.mark.parametrize("handler", [Alarm().ring, lambda *_: Alarm().ring(0, None), signal.default_int_handler])
def test_a_handlers_exception_is_told_from_one_of_the_same_type(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises((TimeoutError, KeyboardInterrupt)), suppress(OSError, KeyboardInterrupt):
            signal.raise_signal(signal.SIGUSR1)
        with suppress(OSError):
            Alarm().ring(0, None)
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "TimeoutError"])
def test_no_call_waits_for_one_that_was_interrupted_and_no_interruption_is_lost(error):
    program = f"""
        import random, signal, sys, threading, warnings
        import torch, ftsafe
        from ftsafe._models.calls import models
        from ftsafe._sync.object_locks import locked, objects

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.steps, self.table = 0, {{}}

            def forward(self, x):
                self.steps += 1
                with locked(self.table):  # as a shim may take, inside a call
                    pass
                if x % 3 == 0:
                    self.table[0] = self.last = [x]
                return x

        def interrupt(number, frame):
            rang.append(True)
            raise {error}

        def call_until_interrupted():
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 4e-4))
            for x in range(10**9):
                model(x)
                if rang or not signal.getitimer(signal.ITIMER_REAL)[0]:
                    return

        def call_others():
            while True:
                model(random.randrange(3))
                answered.set()

        warnings.simplefilter("ignore")
        model, answered, lost, left = ftsafe.share(Model()), threading.Event(), 0, 0
        model(0), model(1), model(1)
        sys.unraisablehook = lambda _: rang.clear()  # Python itself drops what comes in a finalizer
        signal.signal(signal.SIGALRM, interrupt)
        for number in range({1000 * EFFORT}):
            if number == {500 * EFFORT}:
                threading.Thread(target=call_others, daemon=True).start()
            rang = []
            try:
                call_until_interrupted()
                lost += bool(rang)
            except {error}:
                pass
            held = [claim for lock in (models, objects) for claim in (*lock.holders.copy(), *lock.queue)]
            left += any(claim.thread == threading.get_ident() for claim in held)
            if number >= {500 * EFFORT} and number % 10 == 0:
                answered.clear()
                assert answered.wait(20), "another thread is stuck"
        print(lost, left)
    """
    assert run_program(program) == "0 0"


def test_an_interrupted_tokenizer_call_gives_its_backend_back():
    program = """
        import random, signal, ftsafe.auto
        from ftsafe.diagnose.live.stats import living_locks
        from ftsafe.stress.scenarios._sharing import word_tokenizer

        def call_until_interrupted():
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-4))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                tokenizer("quick fox")

        tokenizer, left = word_tokenizer(), 0
        tokenizer("quick fox")
        [lease] = [lock for lock in living_locks() if lock.name == "a tokenizer"]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(2000):
            try:
                call_until_interrupted()
            except KeyboardInterrupt:
                left += bool(lease.user or lease.holders)
        print(left)
    """
    assert run_program(program) == "0"
