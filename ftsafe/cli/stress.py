"""`ftsafe stress`: show each race on the stock libraries, and its fix."""

import argparse
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from itertools import count
from pathlib import Path

import ftsafe
from ftsafe.cli import UsageError

_REPORTS = {"json": "data", "junit": "junit", "html": "page"}
_A_WEEK = 7 * 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME|FILE", help="scenarios, libraries or your own files (default: all)")
    add("--list", action="store_true", help="list the scenarios and run nothing")
    add("--threads", type=_number(int, 2, 1024), default=4, metavar="N", help="threads that hammer (default: 4)")
    add("--seconds", type=_number(float, 0, _A_WEEK), default=0.5, metavar="S", help="time to hammer (default: 0.5)")
    add("--seed", type=int, default=0, metavar="N", help="seed for random choices (default: 0)")
    add("--device", type=_device, default="auto", help="auto, cuda, cuda:N, sim or cpu (default: auto)")
    add("--timeout", type=_number(float, 0.1, _A_WEEK), metavar="S", help="when a scenario counts as hung")
    add("-v", "--verbose", action="store_true", help="show every fault, on stock too")
    add("--replay", metavar="TOKEN", help="run one failing interleaving again")
    add("--json", metavar="FILE", help="write the results as JSON")
    add("--junit", metavar="FILE", help="write the results as JUnit XML")
    add("--html", metavar="FILE", help="write the results as one self-contained page")


def execute(arguments: argparse.Namespace) -> int:
    from ftsafe.stress.explorer import tokens
    from ftsafe.stress.reports import text
    from ftsafe.stress.runner import discovery, supervisor
    from ftsafe.stress.runner.results import Options, Result

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    try:
        token = None if arguments.replay is None else tokens.decode(arguments.replay)
        scenarios = [discovery.origin_of(token)] if token and not arguments.names else discovery.select(arguments.names)
        with ftsafe.patched():  # a mistyped FTSAFE_ONLY or FTSAFE_SKIP is reported once, here
            pass
    except ValueError as error:
        raise UsageError(error) from None
    if arguments.list:
        print(text.printable("\n".join(text.columns([(each.name, each.hazard) for each in scenarios], width))))
        return 0
    if token and len(scenarios) > 1:
        raise UsageError(f"--replay takes one scenario, not {len(scenarios)}")
    if not hasattr(os, "fork"):
        raise UsageError("the runner needs Linux or macOS")
    reports = {kind: _writable(name) for kind in _REPORTS if (name := getattr(arguments, kind)) is not None}
    timeout = arguments.timeout or 60 + 10 * arguments.seconds
    replay = tokens.encode(token) if token else ""
    options = Options(arguments.threads, arguments.seconds, arguments.seed, arguments.device, timeout, replay)
    numbers = count(1)

    def show_progress(result: Result) -> None:
        line = f"[{next(numbers)}/{len(scenarios)}] {result.scenario.name}: {result.verdict}"
        print(text.printable(line), file=sys.stderr, flush=True)

    if sys.stderr.isatty():
        print("Importing the libraries, once stock and once with ftsafe", file=sys.stderr)
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        run = supervisor.run(scenarios, options, show_progress)
    except discovery.BadScenario as error:
        raise UsageError(error) from None
    finally:
        signal.signal(signal.SIGTERM, previous)

    problems = []
    sides = [side for result in run.results for side in result.sides.values()]
    if token and not any(exploration["replayed"] for side in sides for exploration in side.explorations):
        problems.append(f"the token is stale: it fits no exploration in {scenarios[0].name}, so none was replayed")
    for kind, path in reports.items():  # before the table, whose reader may have gone
        try:
            path.write_text(import_module(f"ftsafe.stress.reports.{_REPORTS[kind]}").render(run), encoding="utf-8")
        except OSError as error:
            problems.append(f"cannot write {path}: {error.strerror}")
    table = text.render(run, verbose=arguments.verbose or bool(token), width=width)
    print(table.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    if problems:
        raise UsageError("; ".join(problems))
    return int(any(result.failed for result in run.results))


def _writable(name: str) -> Path:
    """Fail now, not after minutes of work. A report that exists stays until the new one is ready."""
    path = Path(os.path.expanduser(name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror}") from None
    return path


def _number(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def parse(typed: str) -> float:
        try:
            if least <= (value := kind(typed.strip().lower().removesuffix("s") if kind is float else typed)) <= most:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{typed!r} is not a {'whole ' * (kind is int)}number from {least} to {most}")

    return parse


def _device(typed: str) -> str:
    if not re.fullmatch(r"auto|cuda(:[0-9]+)?|sim|cpu", device := "".join(typed.lower().split())):
        raise argparse.ArgumentTypeError(f"{typed!r} is not one of auto, cuda, cuda:N, sim and cpu")
    return device
