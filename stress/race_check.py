"""`pytest --ftsafe-detect`: a race fails the test during which it is first found, or else the run."""

import os
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from ftsafe.diagnose.detector.report import Findings, Race, check_writable, describe
from ftsafe.diagnose.detector.session import watching


class RaceCheck:
    def __init__(self, config: pytest.Config, json: str | None, accept: list[str]) -> None:
        self._findings, self._json = Findings(accept), json and os.path.abspath(os.path.expanduser(json))
        self._incoming: deque[Race] = deque()
        self._outside_tests: list[Race] = []
        if json:
            check_writable(json)
        stack = ExitStack()
        stack.enter_context(watching(self._incoming.append, self._findings.problems.append, self._findings.note))
        config.add_cleanup(stack.close)

    def pytest_report_header(self) -> str:
        return "ftsafe: looking for races"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        try:
            yield
        except BaseException:
            self._outside_tests += self._new_races()
            raise
        if races := self._new_races():
            pytest.fail("\n\n".join(map(describe, races)), pytrace=False)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Take over what a worker of pytest-xdist has found."""
        races, untold, problems, coverage = getattr(node, "workeroutput", {}).get("ftsafe", ([], [], [], {}))
        for what, values in coverage.items():
            for value in values if isinstance(values, list) else [values]:
                self._findings.note(what, value)
        self._outside_tests += [race for race in races if self._findings.add(race) and race in untold]
        self._findings.problems += problems

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        findings = self._findings
        self._outside_tests += self._new_races()
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["ftsafe"] = (
                [*findings.races, *findings.accepted],
                self._outside_tests,
                findings.problems,
                findings.coverage,
            )
        elif self._json:
            findings.save(self._json)
        if findings.races and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for text in (*map(describe, self._outside_tests), self._findings.summary()):
            terminalreporter.write_line(text)

    def _new_races(self) -> list[Race]:
        races = [self._incoming.popleft() for _ in range(len(self._incoming))]
        return list(filter(self._findings.add, races))
