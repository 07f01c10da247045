"""`ftsafe stress`, as a user runs it. These scenarios import no ML library, so a run takes about a second."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ftsafe.cli import main
from ftsafe.shims import SHIMS
from ftsafe.stress.runner import discovery
from support import FREE_THREADED, run_python, wait_until

MARKUP = "<script>alert(1)</script> & \x1b[31m \udc80"

SCENARIOS = {
    "fixed": "trial.expect(trial.shimmed, 'only wrong on stock')",
    "racing": f"trial.together(lambda: trial.expect(False, {MARKUP!r}))",
    "quiet": "trial.hammer(lambda number: trial.expect(number < 3, 'too many threads'))",
    "crashes": "import ctypes; trial.expect(True, ''); trial.shimmed and ctypes.string_at(0)",
    "crashes_on_stock": "import os; trial.expect(True, ''); trial.shimmed or os.abort()",
    "hangs": "import threading; trial.expect(True, ''); trial.shimmed and trial.together(threading.Event().wait)",
    "skips": "trial.together(lambda: trial.skip('no such hardware'))",
    "checks_nothing": "pass",
    "installs": "import ftsafe.auto; trial.expect(True, '')",
    "sides": "import ftsafe; trial.expect(trial.shimmed == any(s[1] != 'off' for s in ftsafe.status().values()), '')",
    "explored": """
        import contextlib, threading
        lock = threading.Lock() if trial.shimmed else contextlib.nullcontext()
        def add(box):
            with lock:
                box[0] += 1  # <b>
        trial.explore(add, add, setup=lambda: [0], check=lambda box: trial.expect(box == [2], 'lost an update'))
    """,
}


def write(folder, name, body):
    source = f'"""Hazard of {name}."""\ndef scenario(trial):\n{textwrap.indent(textwrap.dedent(body), "    ")}\n'
    (folder / f"{name}.py").write_text(source)
    return f"{name}.py"


def stress(*arguments, **options):
    return run_python("-m", "ftsafe", "stress", *arguments, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenarios")
    files = [write(folder, name, body) for name, body in SCENARIOS.items()]
    reports = "--json", "out/run.json", "--junit", "run.xml", "--html", "run.html"
    options = "--threads", "3", "--seconds", "0.01s", "--timeout", "4", "--device", " CPU "
    done = stress(*files, *reports, *options, cwd=folder, env={"FTSAFE_AUTO": "1", "PYTHON_GIL": None})
    done.folder, done.data = folder, json.loads((folder / "out" / "run.json").read_text())
    done.results = {Path(result["name"]).stem: result for result in done.data["scenarios"]}
    return done


@pytest.mark.every_stack
def test_each_verdict(run):
    assert {name: result["verdict"] for name, result in run.results.items()} == {
        "fixed": "fixed",
        "racing": "still racing",
        "quiet": "not reproduced",
        "crashes": "crashed",
        "crashes_on_stock": "fixed",
        "hangs": "hung",
        "skips": "skipped",
        "checks_nothing": "error",
        "installs": "error",
        "sides": "not reproduced",
        "explored": "fixed",
    }
    assert (run.returncode, run.data["format"]) == (1, 1)
    assert "[11/11] explored.py: fixed" in run.stderr


def test_the_table_gives_the_signal_the_stacks_and_the_reason(run):
    assert "killed by SIGSEGV" in run.stdout
    assert "string_at" in run.results["crashes"]["ftsafe"]["details"]
    assert run.results["hangs"]["ftsafe"]["details"].count("most recent call first") == 2
    assert "no such hardware" in run.stdout
    assert "\x1b" not in run.stdout
    assert run.data["gil"].startswith("off" if FREE_THREADED else "on")


def test_junit_counts_what_fails_under_ftsafe(run):
    suite = ElementTree.parse(run.folder / "run.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["11", "1", "4", "1"]
    assert "<script>" in suite.find("testcase/failure").get("message")


def test_the_page_is_self_contained_and_keeps_users_text_as_text(run):
    tags, text = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), text.append
    parser.feed((run.folder / "run.html").read_text(encoding="utf-8"))
    assert not {name for name, _ in tags} & {"script", "link", "img", "b"}
    assert all(value.startswith("#") for _, pairs in tags for name, value in pairs if name in ("href", "src"))
    assert "<script>alert(1)</script>" in "".join(text)
    assert "box[0] += 1  # <b>" in "".join(text)
    assert {"thread 1: add", "thread 2: add"} <= set(text)


def test_a_token_replays_until_its_code_changes(run):
    token = run.results["explored"]["stock"]["explorations"][0]["failure"]["token"]
    again = stress("explored.py", "--replay", token, cwd=run.folder)
    assert again.returncode == 0
    assert f"ftsafe stress explored.py --replay {token}" in again.stdout

    edited = write(run.folder, "edited", SCENARIOS["explored"].replace("box[0] += 1", "box.append(1)"))
    stale = stress(edited, "--replay", token, cwd=run.folder)
    assert stale.returncode == 2
    assert "the token is stale" in stale.stderr


@pytest.mark.skipif(not FREE_THREADED, reason="needs a GIL that can be off")
def test_a_gil_that_is_on_is_reported(tmp_path):
    done = stress(write(tmp_path, "fixed", SCENARIOS["fixed"]), cwd=tmp_path, env={"PYTHON_GIL": "1"})
    assert done.returncode == 0
    assert "GIL on" in done.stdout


def test_only_a_fresh_scenario_starts_without_the_libraries(tmp_path):
    header = "import sys\npreloaded = 'tqdm' in sys.modules\nimport tqdm\n"
    for name, is_fresh in {"forked": False, "fresh": True}.items():
        body = f"FRESH = {is_fresh}\ndef scenario(trial):\n    trial.expect(preloaded != FRESH, 'wrong start')"
        (tmp_path / f"{name}.py").write_text(header + body)
    assert "2 not reproduced" in stress("forked.py", "fresh.py", cwd=tmp_path).stdout


def test_the_summary_counts_the_kinds_of_fix_apart(tmp_path):
    bodies = {"automatic": "pass", "opt_in": "trial.opt_in(list, list)", "simulated": "trial.device_used = 'sim:0'"}
    files = [write(tmp_path, name, f"{body}; {SCENARIOS['fixed']}") for name, body in bodies.items()]
    done = stress(*files, write(tmp_path, "skips", SCENARIOS["skips"]), "--json", "run.json", cwd=tmp_path)
    data = json.loads((tmp_path / "run.json").read_text())
    assert [result["fix"] for result in data["scenarios"]] == ["automatic", "opt-in", "simulated", None]
    assert data["fixes"] == {"automatic": 1, "opt-in": 1, "simulated": 1}
    assert "1 by import ftsafe.auto, 1 with a context manager or pool, 1 on the simulated device" in done.stdout


SEES_A_GPU = """
import importlib, os, sys, torch

visible = lambda: os.environ.get("CUDA_VISIBLE_DEVICES") != ""
torch.cuda.device_count = lambda: int(visible())


def note_how_the_scenario_started(name, *rest, stock=importlib.import_module):
    if not name.startswith("ftsafe.stress.scenarios."):
        return stock(name, *rest)
    is_forked = "ftsafe.stress.runner.server" in sys.orig_argv
    with open(os.environ["LOG"], "a") as log:
        log.write(f"{name.rpartition('.')[2]} {visible()} {is_forked}\\n")
    os._exit(0)


importlib.import_module = note_how_the_scenario_started
"""


def test_beside_a_gpu_a_forked_scenario_cannot_see_it_and_one_that_wants_it_is_not_forked(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SEES_A_GPU)
    env = {"PYTHONPATH": str(tmp_path), "LOG": str(tmp_path / "log"), "CUDA_VISIBLE_DEVICES": None}
    stress("torch.rng_seed", "torch.two_captures", cwd=tmp_path, env=env)
    assert set((tmp_path / "log").read_text().splitlines()) == {"rng_seed False True", "two_captures True False"}


def is_alive(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_runner_leaves_no_process_behind(tmp_path, how):
    body = """
        import os, subprocess, sys
        grandchild = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
        open(f"{os.getppid()} {os.getpid()} {grandchild.pid}.pids", "w").close()
        grandchild.wait()
    """
    command = [sys.executable, "-m", "ftsafe", "stress", write(tmp_path, "slow", body)]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on "ignore"
    runner = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, before)
    with runner:
        wait_until(lambda: len(list(tmp_path.glob("*.pids"))) == 2)
        os.kill(runner.pid, how)
        assert "Traceback" not in runner.communicate()[1]
    assert runner.returncode in (128 + how, -how)
    pids = [pid for file in tmp_path.glob("*.pids") for pid in file.stem.split()]
    wait_until(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize(
    ("arguments", "source", "message"),
    [
        (["accelerate.enviroment"], None, "Did you mean 'accelerate.environment'?"),
        (["missing.py"], None, "cannot read missing.py: No such file"),
        (["mine.py"], "def scenario(", "mine.py does not parse"),
        (["mine.py"], "import no_such_module", "mine.py does not import: ModuleNotFoundError"),
        (["mine.py"], "raise SystemExit(3)", "mine.py does not import: SystemExit: 3"),
        (["mine.py"], "", "mine.py defines no function scenario(trial)"),
        (["mine.py", "--json", "mine.py/run.json"], "", "cannot write mine.py/run.json"),
        (["--replay", "ft1-abc"], None, "is mangled"),
    ],
)
def test_bad_input_gets_one_line(arguments, source, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    if source is not None:
        (tmp_path / "mine.py").write_text(source)
    assert main(["stress", *arguments]) == 2
    output, errors = capfd.readouterr()
    assert (output, errors.count("\n")) == ("", 1)
    assert message in errors


def test_names_select_scenarios_and_libraries():
    everything = [scenario.name for scenario in discovery.select([])]
    assert [each.name for each in discovery.select([" PEFT"])] == [name for name in everything if name[:5] == "peft."]
    assert [each.name for each in discovery.select(["Accelerate.To-Kwargs"])] == ["accelerate.to_kwargs"]


def test_every_shim_is_named_by_a_scenario_and_every_scenario_states_its_hazard():
    scenarios = discovery.select([])
    assert {name for scenario in scenarios for name in scenario.shims} == {shim.name for shim in SHIMS}
    assert [scenario.name for scenario in scenarios if not scenario.hazard] == []
