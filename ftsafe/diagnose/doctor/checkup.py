"""Gathers the facts, and says what to do about them."""

import os
import platform
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import ftsafe
from ftsafe._libraries import CORE
from ftsafe._process.interrupts import suppress
from ftsafe.diagnose.doctor.limits import TORCH_LIMITS, Note, known_crashes
from ftsafe.diagnose.doctor.probes import Probe

LIBRARIES = (*CORE, "tokenizers", "safetensors", "triton")


@dataclass
class Checkup:
    python: str
    executable: str
    free_threaded: bool
    gil_setting: str | None
    """What PYTHON_GIL or `-X gil` asks for."""
    versions: dict[str, str]
    gil_enabled: bool | None = None
    """Once the libraries are imported. None if they could not be."""
    gil_enablers: list[dict[str, str]] = field(default_factory=list)
    shims: list[dict[str, Any]] = field(default_factory=list)
    problems: list[Note] = field(default_factory=list)
    known_crashes: list[Note] = field(default_factory=list)
    limits: list[Note] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)


def check_up() -> Checkup:
    versions = {"ftsafe": ftsafe.__version__}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    setting = str(sys._xoptions.get("gil") or os.environ.get("PYTHON_GIL") or "") or None
    found = Checkup(platform.python_version(), sys.executable, free_threaded, setting, versions)
    _probe(found)
    active = [shim["name"] for shim in found.shims if shim["state"] == "active"]
    found.known_crashes += known_crashes(versions, free_threaded, active)
    found.limits += TORCH_LIMITS if "torch" in versions else ()
    found.next_steps += dict.fromkeys(_next_steps(found))
    return found


def _probe(found: Checkup) -> None:
    questions = {"shims": found.gil_setting} | ({"gil": None} if found.free_threaded else {})
    with ExitStack() as running:
        probes = [running.enter_context(closing(Probe(name, setting))) for name, setting in questions.items()]
        answers = [probe.answer() for probe in probes]
    for fact in (fact for answer in answers for fact in answer.facts):
        if "extension" in fact:
            found.gil_enablers.append(fact)
        elif "broken" in fact:
            what = f"{fact['broken']} does not import: {fact['error']}"
            found.problems.append(Note(what, f"Reinstall {fact['broken']} for this Python."))
        else:
            found.shims, found.gil_enabled = fact["shims"], fact["gil_enabled"]
    for trouble in dict.fromkeys(answer.trouble for answer in answers if answer.trouble):
        found.problems.append(Note(f"A probe {trouble}", "Fix what stopped the probe, and run `ftsafe doctor` again."))
    for shim in found.shims:
        if shim["state"] in ("failed", "unknown"):
            advice = f"{shim['name']} protects nothing here: report its reason and these versions to ftsafe."
            found.problems.append(Note(f"{shim['name']} cannot apply: {shim['reason']}", advice))


def _next_steps(found: Checkup) -> Iterator[str]:
    yield from (note.advice for note in (*found.problems, *found.known_crashes))
    if not found.free_threaded:
        yield "For Python code to run in parallel, use a free-threaded build such as 3.14t. The shims apply here too."
    elif found.gil_setting == "1":
        yield "Unset PYTHON_GIL=1 (or -X gil=1), which keeps the GIL on."
    elif found.gil_enabled:
        yield "Upgrade the extension that turns the GIL on, or set PYTHON_GIL=0 to take the risk of running it without."
    if not found.versions.keys() & {"torch", "accelerate", "transformers"}:
        yield "Install torch, accelerate or transformers: there is nothing to protect yet."
    else:
        yield "Turn the shims on with `import ftsafe.auto`, `ftsafe run` or FTSAFE_AUTO=1."
        yield "Run `ftsafe stress` to see each race, and its fix, with these versions."
