"""`ftsafe run`: become `python script.py ARGS`, with the shims on and the GIL off.

The process is replaced rather than wrapped, so arguments, signals, the exit status and `__main__` are exactly
Python's. The settings travel in the environment, which also covers the processes that the program starts.
Only `--detect` stays as the parent, to report.
"""

import argparse
import os
import signal
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import ftsafe
from ftsafe.cli import UsageError

RACES_FOUND = 66
"""As with Go's race detector and ThreadSanitizer."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ftsafe run [--detect [OPTIONS]] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("--detect", action="store_true", help=f"report races, and exit {RACES_FOUND} if there are any")
    detection = parser.add_argument_group("with --detect")
    detection.add_argument("--no-shims", action="store_true", help="watch the stock libraries")
    detection.add_argument("--json", metavar="FILE", help="write the races there too")
    detection.add_argument(
        "--accept", action="append", default=[], metavar="PLACE", help="a known race, as FILE:LINE or FILE:FUNCTION"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program, then its arguments")


def execute(arguments: argparse.Namespace) -> int:
    command = [sys.executable, *_program(arguments)]
    if not arguments.detect and (arguments.no_shims or arguments.json or arguments.accept):
        raise UsageError("--no-shims, --json and --accept go with --detect")
    try:
        with ftsafe.patched():  # a misspelt FTSAFE_ONLY or FTSAFE_SKIP stops the run before it starts
            pass
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not _has_startup_file():
        raise UsageError("ftsafe.pth is not in site-packages. Install ftsafe with pip, or add `import ftsafe.auto`.")

    environment = {**os.environ, "FTSAFE_AUTO": "0" if arguments.no_shims else "1"}
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        gil = "this Python is not free-threaded, so the GIL is on"
    elif environment.get("PYTHON_GIL") == "1":
        gil = "the GIL stays on, as PYTHON_GIL=1 asks"
    elif not arguments.no_shims and environment.get("PYTHON_GIL") != "0":
        gil = "the GIL is kept off, unless an extension other than triton needs it"
    else:
        environment["PYTHON_GIL"] = "0"
        gil = "the GIL is kept off (PYTHON_GIL=0)"
    if arguments.detect:
        return _detect(command, environment, arguments, gil)
    print(f"ftsafe: shims on; {gil}", file=sys.stderr, flush=True)
    if os.name == "nt":  # exec there returns to the shell at once
        return subprocess.call(command, env=environment)
    return os.execve(sys.executable, command, environment)


def _detect(command: list[str], environment: dict[str, str], arguments: argparse.Namespace, gil: str) -> int:
    from ftsafe.diagnose.detector import report
    from ftsafe.diagnose.detector.supervisor import supervise

    try:
        report.check_python()
        findings = report.Findings(arguments.accept)
        if arguments.json:
            report.check_writable(arguments.json)
    except (RuntimeError, ValueError) as error:
        raise UsageError(str(error)) from None
    print(
        f"ftsafe: looking for races; shims {'off' if arguments.no_shims else 'on'}; {gil}", file=sys.stderr, flush=True
    )
    status = supervise(command, environment, findings)
    if arguments.json:
        findings.save(arguments.json)
    print(findings.summary(), file=sys.stderr, flush=True)
    if status > 0 or not findings.races:
        return status if status >= 0 else _die_of(-status)
    return RACES_FOUND


def _die_of(number: int) -> int:
    """End as the program did, which is how a shell or a service manager tells a stop from a failure."""
    if number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):  # the others would dump this core too
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    return 128 + number


def _program(arguments: argparse.Namespace) -> list[str]:
    if arguments.module:
        return ["-m", *arguments.module, *arguments.script]
    words: list[str] = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not words:
        raise UsageError("name a script, or a module with -m")
    if not os.path.exists(words[0]):
        hint = " (leave out `python`)" if Path(words[0]).name.startswith("python") else ""
        raise UsageError(f"no such script: {words[0]}{hint}")
    return words


def _has_startup_file() -> bool:
    return any(Path(folder, "ftsafe.pth").exists() for folder in [*site.getsitepackages(), site.getusersitepackages()])
