"""`ftsafe run`: become `python script.py ARGS`, with the shims on and the GIL off.

The process is replaced rather than wrapped, so arguments, signals, the exit status and `__main__` are exactly
Python's. The settings travel in the environment, which also covers the processes that the program starts.
"""

import argparse
import os
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import ftsafe
from ftsafe.cli import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ftsafe run (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program, then its arguments")


def execute(arguments: argparse.Namespace) -> int:
    command = [sys.executable, *_program(arguments)]
    try:
        with ftsafe.patched():  # a misspelt FTSAFE_ONLY or FTSAFE_SKIP stops the run before it starts
            pass
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not _has_startup_file():
        raise UsageError("ftsafe.pth is not in site-packages. Install ftsafe with pip, or add `import ftsafe.auto`.")

    environment = {**os.environ, "FTSAFE_AUTO": "1"}
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        gil = "this Python is not free-threaded, so the GIL is on"
    elif environment.get("PYTHON_GIL") == "1":
        gil = "the GIL stays on, as PYTHON_GIL=1 asks"
    else:
        environment["PYTHON_GIL"] = "0"
        gil = "the GIL is kept off (PYTHON_GIL=0)"
    print(f"ftsafe: shims on; {gil}", file=sys.stderr, flush=True)
    if os.name == "nt":  # exec there returns to the shell at once
        return subprocess.call(command, env=environment)
    return os.execve(sys.executable, command, environment)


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
