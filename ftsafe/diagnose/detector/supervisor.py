"""Runs a program as a child, and gathers what the detector finds in it and in the processes that it starts.

The program may end by a signal or `os._exit`, so only a parent can be sure to give the summary and the exit status.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ftsafe._process.interrupts import suppress
from ftsafe.diagnose.detector.report import Findings, describe

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")
_POLL = 0.1


def supervise(command: list[str], environment: Mapping[str, str], findings: Findings) -> int:
    """Print each race as it is found, and return the program's exit code, which is negative for a signal."""
    with tempfile.NamedTemporaryFile(prefix="ftsafe-races-") as spool:
        child = subprocess.Popen(command, env={**environment, "FTSAFE_RACES_TO": spool.name}, close_fds=False)
        unread, status, has_started = b"", None, False
        with _passing_signals_to(child):
            while status is None:
                with suppress(subprocess.TimeoutExpired):
                    status = child.wait(_POLL)
                *lines, unread = (unread + spool.read()).split(b"\n")
                for finding in map(json.loads, lines):
                    if "started" in finding:
                        has_started = True
                    elif "problem" in finding:
                        findings.problems += {finding["problem"]}.difference(findings.problems)
                    elif "progress" in finding:
                        findings.note(*finding["progress"])
                    elif findings.add(finding["race"]):
                        with suppress(OSError):  # the program must not be left behind for want of a reader
                            print(f"\n{describe(finding['race'])}\n", file=sys.stderr, flush=True)
    if not has_started and not findings.problems:
        findings.problems.append("it never started in the program")
    return status


@contextmanager
def _passing_signals_to(child: subprocess.Popen[bytes]) -> Iterator[None]:
    def pass_on(number: int, frame: object) -> None:
        if signal.Signals(number).name not in _FROM_THE_KEYBOARD or not _has_the_terminal():  # it tells both of us
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _has_the_terminal() -> bool:
    if os.name == "nt":
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
