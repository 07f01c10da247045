"""What a scenario is given: ways to make threads meet, and the oracle that counts what went wrong.

A scenario is a file with a docstring and a function `scenario(trial)`. It runs twice, in separate processes:
on the stock libraries and with the shims on. The threads that a Trial starts are strangers to each other: none
inherits the blocks of the thread that started it.
"""

import math
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from ftsafe._sync import request

Job = Callable[[], object]
Block = Callable[[], AbstractContextManager[Any]]

PATIENCE = 0.5
"""How long a forced meeting waits, in seconds. A fix that makes threads take turns prevents the meeting."""


class Skipped(BaseException):
    """The scenario does not apply here. Not an Exception, so that it is never counted as a fault."""


@dataclass
class Trial:
    """What a scenario is given. It has an empty `folder`, a `seed`, and `shimmed`, which says whether ftsafe is on."""

    folder: Path
    shimmed: bool = False
    threads: int = 4
    seconds: float = 0.5
    seed: int = 0
    requested_device: str = "auto"
    device_used: str = ""
    checks: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    name: str = ""
    replay: str = ""
    explorations: list[dict[str, Any]] = field(default_factory=list)
    first_traceback: str = ""
    skipped: str | None = None
    broken: str = ""
    """Why the run proves nothing either way."""
    _is_exploring: bool = field(default=False, repr=False)
    _tally: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def expect(self, condition: object, fault: str) -> None:
        """Count one check, and `fault` unless `condition` holds."""
        if self._is_exploring:
            if not condition:
                raise AssertionError(fault)
            return
        with self._tally:
            self.checks += 1
            if not condition:
                self.faults[" ".join(fault.split())[:200]] += 1

    def expect_equal(self, got: object, want: object, fault: str) -> None:
        """`expect` equality, bit for bit, looking into tensors, mappings and sequences."""
        self.expect(identical(got, want), fault)

    def skip(self, reason: str) -> NoReturn:
        """End the scenario, which does not apply here."""
        raise Skipped(reason)

    def opt_in(self, with_ftsafe: Block, without: Block = nullcontext) -> AbstractContextManager[Any]:
        """Return the block that a program would use under ftsafe, or on stock."""
        return with_ftsafe() if self.shimmed else without()

    def device(self, *, simulated: bool = True) -> str:
        """Return an accelerator: CUDA if present, else the simulated one where that means something."""
        from ftsafe.stress.devices import choose_device

        self.device_used = choose_device(self.requested_device, simulated=simulated)
        return self.device_used

    def attempt(self, job: Job) -> None:
        """Run `job` here. An exception is a fault."""
        try:
            job()
        except Exception as error:
            self.blame(error)

    def blame(self, error: BaseException) -> None:
        """Count `error` as a fault."""
        self.first_traceback = self.first_traceback or "".join(traceback.format_exception(error)).strip()
        self.expect(False, f"{type(error).__name__}: {error}")

    def together(self, *jobs: Job) -> None:
        """Run each job once, in a thread of its own, all starting at the same moment."""
        start = threading.Barrier(len(jobs))

        def at_the_signal(job: Job) -> Job:
            return lambda: (start.wait(), job())

        for thread in [self._start(at_the_signal(job)) for job in jobs]:
            thread.join()

    def hammer(self, job: Callable[[int], object], *, threads: int | None = None) -> None:
        """Repeat `job(thread_number)` on many threads, at least once and until the time is up."""
        deadline = time.monotonic() + self.seconds

        def repeat(number: int) -> Job:
            def loop() -> None:
                self.attempt(lambda: job(number))
                while time.monotonic() < deadline:
                    self.attempt(lambda: job(number))

            return loop

        self.together(*map(repeat, range(threads or self.threads)))

    def rounds(self) -> Iterator[int]:
        """Count up, at least once and until the time is up: for races that need fresh objects each time."""
        deadline, number = time.monotonic() + self.seconds, 0
        while not number or time.monotonic() < deadline:
            yield number
            number += 1

    @contextmanager
    def beside(self, block: Block, owner_view: Job = lambda: None) -> Iterator[None]:
        """Be the bystander while another thread sits inside `block`. That thread then runs `owner_view` there."""
        inside, leave = threading.Event(), threading.Event()

        def sit() -> None:
            try:
                with block():
                    inside.set()
                    leave.wait()
                    owner_view()
            finally:
                inside.set()

        owner = self._start(sit)
        inside.wait()
        try:
            yield
        finally:
            leave.set()
            owner.join()

    def crossed(
        self, first: Block, second: Block, first_view: Job = lambda: None, second_view: Job = lambda: None
    ) -> None:
        """A enters `first`, B enters `second`, A leaves, B leaves. Each runs its view just before it leaves."""
        first_in, second_in, first_out = threading.Event(), threading.Event(), threading.Event()

        def thread_a() -> None:
            try:
                with first():
                    first_in.set()
                    second_in.wait(PATIENCE)
                    first_view()
            finally:
                first_in.set()
                first_out.set()

        def thread_b() -> None:
            first_in.wait()
            with second():
                second_in.set()
                first_out.wait()
                second_view()

        self.together(thread_a, thread_b)

    def interject(self, job: Job) -> threading.Thread:
        """Let another thread run `job` right now. If something holds it up, go on; join the result later."""
        thread = self._start(job)
        thread.join(PATIENCE)
        return thread

    def explore(
        self,
        *threads: Callable[..., object],
        setup: Job | None = None,
        check: Callable[..., object] | None = None,
        schedules: int = 60,
    ) -> None:
        """Try `schedules` interleavings with the explorer. In them a failed `expect` fails the run."""
        if sys.version_info < (3, 12):
            self.skip("the explorer needs Python 3.12 or later")
        from ftsafe.stress.explorer import api, tokens

        found, replayed, self._is_exploring = None, False, True
        try:
            if self.replay:
                with suppress(tokens.TokenError):  # it may be for the other side, or for another exploration
                    found, replayed = api.explore(*threads, setup=setup, check=check, replay=self.replay), True
            found = found or api.explore(*threads, setup=setup, check=check, schedules=schedules, seed=self.seed)
        except Exception as error:
            self.broken = f"could not explore: {type(error).__name__}: {error}"
            raise
        finally:
            self._is_exploring = False
        data = found.as_data() | {"replayed": replayed}
        self.explorations.append(data)
        self.checks += found.schedules - 1
        if (failure := found.failure) is not None:
            if isinstance(failure.error, Skipped):
                raise failure.error
            token = tokens.decode(failure.token)._replace(origin=tokens.fingerprint(self.name))
            data["failure"]["token"] = tokens.encode(token)
        self.expect(failure is None, failure.headline.removeprefix("AssertionError: ") if failure else "")

    def _start(self, job: Job) -> threading.Thread:
        def run() -> None:
            try:
                self.attempt(job)
            except Skipped as skipped:
                self.skipped = str(skipped)

        thread = threading.Thread(target=run, daemon=True)
        with request.seeing(()):
            thread.start()
        return thread


def identical(got: Any, want: Any) -> bool:
    if hasattr(want, "is_meta"):
        if not hasattr(got, "is_meta") or (got.dtype, got.shape, got.device) != (want.dtype, want.shape, want.device):
            return False
        return bool(want.is_meta or ((got == want) | ((got != got) & (want != want))).all())
    if isinstance(want, Mapping):
        return isinstance(got, Mapping) and got.keys() == want.keys() and all(identical(got[k], want[k]) for k in want)
    if isinstance(want, list | tuple):
        return isinstance(got, list | tuple) and len(got) == len(want) and all(map(identical, got, want))
    if isinstance(want, float) and isinstance(got, float) and math.isnan(want):
        return math.isnan(got)
    return bool(got == want)
