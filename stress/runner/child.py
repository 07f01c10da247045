"""One scenario on one side, in the process that was forked or started for it."""

import faulthandler
import importlib
import importlib.util
import json
import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import ftsafe
from ftsafe._libraries import CORE
from ftsafe.stress.runner.discovery import Scenario
from ftsafe.stress.runner.results import Options, Outcome
from ftsafe.stress.trial import Skipped, Trial

OUTCOME, CRASH, HANG, OUTPUT = "outcome.json", "crash.txt", "hang.txt", "output.txt"


def take_side(shimmed: bool) -> None:
    if shimmed:
        ftsafe.install()
    elif "ftsafe._control" in sys.modules:  # a sitecustomize may have turned the shims on
        ftsafe.uninstall()


def run_and_exit(scenario: Scenario, shimmed: bool, options: Options, folder: Path) -> NoReturn:
    """Leave the outcome, or the stacks of a crash or hang, in `folder`."""
    try:
        faulthandler.enable(os.open(folder / CRASH, os.O_WRONLY | os.O_CREAT))
        faulthandler.dump_traceback_later(
            options.timeout, file=os.open(folder / HANG, os.O_WRONLY | os.O_CREAT), exit=True
        )
        outcome = _run(scenario, shimmed, options, folder / "scratch")
        outcome.gil_enabled = getattr(sys, "_is_gil_enabled", lambda: True)()
        (folder / "partial").write_text(json.dumps(asdict(outcome)))
        (folder / "partial").rename(folder / OUTCOME)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(0)  # threads that the scenario left behind must not hold the process up


def _run(scenario: Scenario, shimmed: bool, options: Options, scratch: Path) -> Outcome:
    scratch.mkdir()
    trial = Trial(scratch, shimmed, options.threads, options.seconds, options.seed, options.device)
    trial.name, trial.replay = scenario.name, options.replay
    try:
        function = getattr(_load(scenario), "scenario", None)
    except Skipped as skipped:
        return Outcome("skipped", str(skipped))
    except BaseException as error:
        if missing := _missing_library(error, scenario):
            return Outcome("skipped", missing)
        return Outcome("error", f"does not import: {_one_line(error)}", traceback.format_exc(), loaded=False)
    if not callable(function):
        return Outcome("error", "defines no function scenario(trial)", loaded=False)

    try:
        function(trial)
    except Skipped as skipped:
        trial.skipped = str(skipped)
    except Exception as error:
        if missing := _missing_library(error, scenario):
            return Outcome("skipped", missing)
        trial.blame(error)
    except BaseException as error:
        return Outcome("error", f"ended early with {_one_line(error)}", traceback.format_exc())
    return _judge(trial)


def _judge(trial: Trial) -> Outcome:
    outcome = Outcome(
        "raced" if trial.faults else "passed",
        details=trial.first_traceback,
        checks=trial.checks,
        faults=dict(trial.faults),
        explorations=trial.explorations,
        device=trial.device_used,
    )
    if not trial.shimmed and _shims_are_on():
        outcome.state, outcome.reason = "error", "turns the shims on itself, so there is no stock side"
    elif trial.broken:
        outcome.state, outcome.reason = "error", trial.broken
    elif trial.skipped is not None and not trial.faults:
        outcome.state, outcome.reason = "skipped", trial.skipped
    elif not trial.checks:
        outcome.state, outcome.reason = "error", "made no check: call trial.expect"
    return outcome


def _load(scenario: Scenario) -> ModuleType:
    if scenario.is_built_in:
        return importlib.import_module(f"ftsafe.stress.scenarios.{scenario.name}")
    sys.path.insert(0, os.path.dirname(scenario.path))
    loader = importlib.machinery.SourceFileLoader("__scenario__", scenario.path)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    # Not exec_module: cached bytecode would hide an edit made within the same second.
    exec(loader.source_to_code(loader.get_data(scenario.path), scenario.path), vars(module))
    return module


def _missing_library(error: BaseException, scenario: Scenario) -> str:
    """In a user's file only the known libraries are optional: any other missing module is likelier a typo."""
    if not isinstance(error, ModuleNotFoundError) or not error.name:
        return ""
    library = error.name.partition(".")[0]
    if not scenario.is_built_in:
        return f"{library} is not installed" if error.name in CORE else ""
    if library == "ftsafe":
        return ""
    return f"{library} is not installed" if library == error.name else f"this version has no {error.name}"


def _shims_are_on() -> bool:
    return "ftsafe._control" in sys.modules and any(shim.state != "off" for shim in ftsafe.status().values())


def _one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


if __name__ == "__main__":
    _scenario, _shimmed, _options, _folder = json.loads(sys.argv[1])
    take_side(_shimmed)
    run_and_exit(Scenario(**_scenario), _shimmed, Options(**_options), Path(_folder))
