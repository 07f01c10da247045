"""Starts a server for each side, both at once, and pairs up their outcomes."""

import json
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from importlib import metadata
from queue import SimpleQueue
from threading import Thread

import ftsafe
from ftsafe._libraries import CORE
from ftsafe.stress.runner.discovery import BadScenario, Scenario
from ftsafe.stress.runner.results import Options, Outcome, Result, Run

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def run(scenarios: list[Scenario], options: Options, on_result: Callable[[Result], None] = lambda _: None) -> Run:
    """Run every scenario on both sides. Raises BadScenario if a user's file does not import."""
    started, results = time.monotonic(), []
    with ExitStack() as servers:
        stock, shimmed = (servers.enter_context(closing(_Server(scenarios, side, options))) for side in (False, True))
        for scenario, on_stock in zip(scenarios, stock.outcomes(), strict=False):
            if not on_stock.loaded and not scenario.is_built_in:
                raise BadScenario(f"{scenario.name} {on_stock.reason}")
            results.append(Result(scenario, on_stock, next(shimmed.outcomes())))
            on_result(results[-1])
    selection = {name: os.environ[name] for name in ("FTSAFE_ONLY", "FTSAFE_SKIP") if os.environ.get(name)}
    return Run(options, versions(), FREE_THREADED, selection, results, round(time.monotonic() - started, 1))


def versions() -> dict[str, str]:
    found = {"ftsafe": ftsafe.__version__, "Python": platform.python_version() + "t" * FREE_THREADED}
    for library in CORE:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


class _Server:
    def __init__(self, scenarios: list[Scenario], shimmed: bool, options: Options) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed in close)
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        # A session of its own: Ctrl-C reaches only the runner, which then stops everything in order.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ftsafe.stress.runner.server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=_environment(shimmed),
            start_new_session=True,
        )
        assert self._process.stdin is not None
        self._work = self._process.stdin
        Thread(target=self._listen, daemon=True).start()
        with suppress(BrokenPipeError):
            self._work.write(json.dumps([list(map(asdict, scenarios)), shimmed, asdict(options)]).encode() + b"\n")
            self._work.flush()

    def outcomes(self) -> Iterator[Outcome]:
        while line := self._lines.get():
            yield Outcome(**json.loads(line))
        self._errors.seek(0)
        output = self._errors.read().decode(errors="replace")[-3000:]
        while True:
            self._lines.put(b"")
            yield Outcome("error", f"the process that imports the libraries ended with {self._process.wait()}", output)

    def close(self) -> None:
        self._process.terminate()
        with suppress(BrokenPipeError):
            self._work.close()
        try:
            self._process.wait(3)
        except subprocess.TimeoutExpired:  # deep in an import, so it has no child yet
            self._process.kill()
            self._process.wait()
        self._errors.close()

    def _listen(self) -> None:
        """Drain the pipe, so that the faster side never waits for the slower."""
        assert self._process.stdout is not None
        with self._process.stdout as replies:
            for line in replies:
                self._lines.put(line)
        self._lines.put(b"")


def _environment(shimmed: bool) -> dict[str, str]:
    environment = {"OMP_NUM_THREADS": "1", **os.environ, "FTSAFE_AUTO": "1"}
    if not shimmed:
        del environment["FTSAFE_AUTO"]
    if FREE_THREADED and not environment.get("PYTHON_GIL"):
        environment["PYTHON_GIL"] = "0"
    return environment
