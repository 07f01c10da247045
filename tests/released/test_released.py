"""What was written against a release, or stored with it, keeps working. The JSON files here are format 1."""

import json
import sys
from pathlib import Path

import pytest

from support import run_python

HERE = Path(__file__).parent
CHANGED_DEFAULTS = {("ftsafe.save_sharded", "fsync"): "True"}
"""Each has an upgrade step in the changelog."""


def stored(name):
    return json.loads((HERE / f"{name}.json").read_text())


def fields(value, path=""):
    """Return each path through a report, with the type at its end. A list's items count as one."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    if isinstance(value, dict) and not path.endswith("faults"):
        return {field for key, item in value.items() for field in fields(item, f"{path}.{key}")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def test_every_name_flag_and_argument_is_still_there():
    now, then = json.loads(run_python(HERE / "surface.py").stdout), stored("surface")
    assert set(then["names"]) <= set(now["names"])
    for name, parameters in then["callables"].items():
        kept, added = now["callables"][name][: len(parameters)], now["callables"][name][len(parameters) :]
        expected = [[each, kind, CHANGED_DEFAULTS.get((name, each), default)] for each, kind, default in parameters]
        assert kept == expected and all(default is not None for *_, default in added), name


@pytest.mark.every_stack
def test_a_program_of_the_first_release_runs_unchanged(tmp_path):
    variables = {"FTSAFE_AUTO": "1", "FTSAFE_ONLY": "accelerate.empty_weights, peft", "FTSAFE_SKIP": "peft"}
    done = run_python("-W", "error::RuntimeWarning", HERE / "program.py", tmp_path, env=variables)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("command", [["doctor"], ["audit", "swaps.py"]], ids=lambda command: command[0])
def test_a_report_has_every_field_of_a_stored_one(command):
    report = json.loads(run_python("-m", "ftsafe", *command, "--json", cwd=HERE).stdout)
    assert report["format"] == 1 and fields(stored(command[0])) <= fields(report)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="the tokens were made with this stack's libraries")
@pytest.mark.parametrize("scenario", stored("stress")["scenarios"], ids=lambda scenario: scenario["name"])
def test_a_stored_token_replays_and_the_report_keeps_its_fields(scenario, tmp_path):
    [failure] = [exploration["failure"] for exploration in scenario["stock"]["explorations"]]
    options = ["--replay", failure["token"], "--json", tmp_path / "report.json"]
    run_python("-m", "ftsafe", "stress", scenario["name"], *options, cwd=HERE)
    report = json.loads((tmp_path / "report.json").read_text())
    [replayed] = report["scenarios"][0]["stock"]["explorations"]
    assert replayed["replayed"] and replayed["failure"]["kind"] == failure["kind"]
    assert report["format"] == 1 and fields(stored("stress") | {"scenarios": [scenario]}) <= fields(report)
