"""Questions that need the libraries imported. Each runs in a process of its own, which may crash or hang.

`python -m ftsafe.diagnose.doctor.probes gil|shims` prints one line of JSON for each thing that it learns.
"""

import json
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from ftsafe._libraries import CORE
from ftsafe._patching.import_hook import exists
from ftsafe._process.interrupts import pass_on_interruption

TIME_LIMIT = 180
_SMALL_EXTENSIONS = (
    *("numpy", "safetensors", "tokenizers", "triton", "sentencepiece"),
    *("regex", "yaml", "psutil", "hf_xet", "PIL.Image"),
)
# torch._dynamo is what an optimizer or a transformers model class imports.
_LIBRARIES = ("torch", "torch._dynamo", "accelerate", "transformers.modeling_utils", "peft", "diffusers")

Report = Callable[[dict[str, Any]], None]


class Answer(NamedTuple):
    facts: list[dict[str, Any]]
    trouble: str
    """Why the probe did not finish."""


class Probe:
    """Starts at once, so that several can run together."""

    def __init__(self, name: str, python_gil: str | None) -> None:
        environment = {key: value for key, value in os.environ.items() if key not in ("PYTHON_GIL", "FTSAFE_AUTO")}
        if python_gil:
            environment["PYTHON_GIL"] = python_gil
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, name],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
        )

    def answer(self) -> Answer:
        try:
            output, errors = self._process.communicate(timeout=TIME_LIMIT)
        except subprocess.TimeoutExpired as expired:
            output, trouble = expired.stdout or b"", f"did not finish within {TIME_LIMIT} s"
        else:
            code, last_words = self._process.returncode, errors.decode(errors="replace").strip().rpartition("\n")[2]
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            trouble = f"{ending}: {last_words}".removesuffix(": ") if code else ""
        facts = [json.loads(line) for line in output.splitlines()]
        if trouble and facts and "importing" in facts[-1]:
            trouble = f"was importing {facts[-1]['importing']} and {trouble}"
        return Answer([fact for fact in facts if "importing" not in fact], trouble)

    def close(self) -> None:
        self._process.kill()
        self._process.__exit__(None, None, None)


def _find_what_enables_the_gil(report: Report) -> None:
    """Python names only the first culprit in a process, so each small extension gets a fork to itself."""
    import ftsafe

    for name in filter(exists, _SMALL_EXTENSIONS if hasattr(os, "fork") else ()):
        if pid := os.fork():
            os.waitpid(pid, 0)
        else:
            try:
                _import_watching_the_gil(name, report)
            finally:
                os._exit(0)
    ftsafe.install(only="triton.gil, tokenizers.gil", skip=())  # or those two would hide any other
    for name in filter(exists, _LIBRARIES):
        if _import_watching_the_gil(name, report):
            return


def _import_watching_the_gil(name: str, report: Report) -> bool:
    report({"importing": name})
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            import_module(name)
        except Exception as error:  # the other probe reports libraries that do not import
            pass_on_interruption(error)
            return False
    if _gil_is_on():
        named = re.search(r"enabled to load module '([^']+)'", " ".join(str(each.message) for each in caught))
        report({"extension": named[1] if named else name, "imported_by": name})
    return _gil_is_on()


def _survey_shims(report: Report) -> None:
    import ftsafe
    from ftsafe.diagnose.shim_status import status_after_imports

    ftsafe.install()
    for name in CORE:
        if exists(name):
            report({"importing": name})
            try:
                import_module(name)
            except Exception as error:
                pass_on_interruption(error)
                report({"broken": name, "error": " ".join(f"{type(error).__name__}: {error}".split())})
    report({"importing": "the shims' targets"})
    report({"shims": [status._asdict() for status in status_after_imports().values()], "gil_enabled": _gil_is_on()})


def _gil_is_on() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


if __name__ == "__main__":
    _answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print while they are imported
    _question = {"gil": _find_what_enables_the_gil, "shims": _survey_shims}[sys.argv[1]]
    _question(lambda fact: print(json.dumps(fact), file=_answers, flush=True))
    os._exit(0)
