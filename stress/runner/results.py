"""What a run is asked to do and what came of it. These records cross process boundaries as JSON."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ftsafe.stress.runner.discovery import Scenario

State = Literal["passed", "raced", "crashed", "hung", "skipped", "error"]
Verdict = Literal["fixed", "not reproduced", "skipped", "still racing", "crashed", "hung", "error"]
VERDICTS: tuple[Verdict, ...] = ("fixed", "not reproduced", "skipped", "still racing", "crashed", "hung", "error")
FAILING = VERDICTS[3:]
Fix = Literal["automatic", "opt-in", "simulated"]
FIXES: tuple[Fix, ...] = ("automatic", "opt-in", "simulated")


@dataclass(frozen=True)
class Options:
    threads: int = 4
    seconds: float = 0.5
    seed: int = 0
    device: str = "auto"
    timeout: float = 60
    replay: str = ""


@dataclass
class Outcome:
    """One scenario on one side."""

    state: State
    reason: str = ""
    """One line: why it was skipped, the signal, the error."""
    details: str = ""
    """Stacks, and the end of the output."""
    checks: int = 0
    faults: dict[str, int] = field(default_factory=dict)
    explorations: list[dict[str, Any]] = field(default_factory=list)
    device: str = ""
    gil_enabled: bool | None = None
    """Read after the work, because an import can turn the GIL on."""
    loaded: bool = True
    seconds: float = 0

    @property
    def summary(self) -> str:
        if self.state == "raced" and self.failures:
            return "race found"
        if self.state == "raced":
            return f"{sum(self.faults.values())} of {self.checks} wrong"
        return f"0 of {self.checks} wrong" if self.state == "passed" else self.state

    @property
    def complaint(self) -> str:
        """The commonest fault, or the reason."""
        return self.reason or max(self.faults, key=self.faults.__getitem__, default="")

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The failing interleavings that the explorer found."""
        return [exploration["failure"] for exploration in self.explorations if exploration["failure"]]


@dataclass
class Result:
    scenario: Scenario
    stock: Outcome
    ftsafe: Outcome

    @property
    def sides(self) -> dict[str, Outcome]:
        return {"stock": self.stock, "ftsafe": self.ftsafe}

    @property
    def verdict(self) -> Verdict:
        if self.ftsafe.state == "raced":
            return "still racing"
        if self.ftsafe.state in ("crashed", "hung", "error"):
            return self.ftsafe.state
        if self.stock.state == "error":
            return "error"
        if "skipped" in (self.stock.state, self.ftsafe.state):
            return "skipped"
        return "not reproduced" if self.stock.state == "passed" else "fixed"

    @property
    def failed(self) -> bool:
        return self.verdict in FAILING

    @property
    def telling_side(self) -> Outcome:
        """The side that explains the verdict."""
        return self.stock if self.ftsafe.state == "passed" or self.stock.state == self.verdict else self.ftsafe

    @property
    def device(self) -> str:
        return self.ftsafe.device or self.stock.device

    @property
    def fix(self) -> Fix | None:
        """What a verdict of "fixed" rests on. One on the simulated device says nothing about a real one."""
        if self.verdict != "fixed":
            return None
        return "simulated" if self.device.startswith("sim") else "opt-in" if self.scenario.needs_opt_in else "automatic"


@dataclass
class Run:
    options: Options
    versions: dict[str, str]
    free_threaded: bool
    selection: dict[str, str]
    """FTSAFE_ONLY and FTSAFE_SKIP, where set."""
    results: list[Result]
    seconds: float

    @property
    def counts(self) -> dict[Verdict, int]:
        return {verdict: sum(result.verdict == verdict for result in self.results) for verdict in VERDICTS}

    @property
    def fixes(self) -> dict[Fix, int]:
        return {fix: sum(result.fix == fix for result in self.results) for fix in FIXES}

    @property
    def gil(self) -> str:
        if not self.free_threaded:
            return "on (not a free-threaded build)"
        seen = [side.gil_enabled for result in self.results for side in result.sides.values()]
        on, off = seen.count(True), seen.count(False)
        if on and off:
            return f"on after {on} of {on + off} runs"
        return "on" if on else "off" if off else "unknown"
