"""Every way to turn ftsafe on. tqdm stands in for the heavy libraries: it imports in a moment."""

import json
import signal
import subprocess
import sys

import pytest

import ftsafe
from support import FREE_THREADED, run_program, run_python

pytestmark = pytest.mark.every_stack

STATE = "import tqdm.contrib.concurrent, ftsafe; print(ftsafe.status()['tqdm.class_lock'].state)"


@pytest.mark.parametrize(
    "program",
    [
        "import ftsafe.auto",
        "import tqdm.contrib.concurrent; import ftsafe.auto",
        "import threading; t = threading.Thread(target=__import__, args=['ftsafe.auto']); t.start(); t.join()",
    ],
)
def test_auto_before_or_after_the_library_and_from_any_thread(program):
    assert run_program(f"{program}; {STATE}") == "active"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"FTSAFE_AUTO": "1"}, "active"),
        ({"FTSAFE_AUTO": " True "}, "active"),
        ({"FTSAFE_AUTO": "0"}, "off"),
        ({"FTSAFE_AUTO": "1", "FTSAFE_SKIP": "torch, TQDM"}, "off"),
        ({"FTSAFE_AUTO": "1", "FTSAFE_ONLY": "torch"}, "off"),
        ({"FTSAFE_AUTO": "1", "FTSAFE_ONLY": "tqdm.class_lock", "FTSAFE_SKIP": ""}, "active"),
    ],
)
def test_the_variables(variables, expected):
    assert run_program(STATE, env=variables) == expected


def test_the_startup_file_is_inert_without_the_variable():
    loaded = run_program("import sys; print(*sys.modules)", env={"FTSAFE_AUTO": None}).split()
    # From 3.15 an entry point stands in for the line of code, and has to be imported to read the variable.
    expected = {"ftsafe", "ftsafe._startup"} if sys.version_info >= (3, 15) else set()
    assert {name for name in loaded if name.partition(".")[0] == "ftsafe"} == expected


def test_a_misspelt_name_is_an_error_but_does_not_break_interpreter_start():
    done = run_python("-c", "import ftsafe.auto", env={"FTSAFE_SKIP": "acelerate"})
    assert done.returncode == 1
    assert "Did you mean 'accelerate'?" in done.stderr
    done = run_python("-c", STATE, env={"FTSAFE_SKIP": "acelerate", "FTSAFE_AUTO": "1"})
    assert (done.stdout, len(done.stderr.splitlines())) == ("active\n", 1)


def test_a_second_install_adds_and_skip_takes_away():
    def on():
        return {name.partition(".")[0] for name, shim in ftsafe.status().items() if shim.state != "off"}

    try:
        ftsafe.install(only="tqdm")
        ftsafe.install(only=["peft", "triton"], skip="triton")
        assert on() == {"tqdm", "peft"}
        with ftsafe.patched(only="diffusers"):
            ftsafe.install(only=(), skip="peft")
            assert on() == {"tqdm", "diffusers"}
    finally:
        ftsafe.uninstall()
    assert not on()


@pytest.mark.parametrize("absent", ["torch accelerate transformers peft diffusers triton", "accelerate triton peft"])
def test_shims_work_with_other_libraries_absent(absent):
    run_program(f"""
        import sys
        sys.modules.update(dict.fromkeys({absent.split()}))
        import ftsafe.auto
        if "torch" not in sys.modules:
            import transformers.modeling_utils
            assert ftsafe.status()["transformers.dtype"].state == "active"
        assert not [shim for shim in ftsafe.status().values() if shim.state == "failed"]
        assert ftsafe.status()["accelerate.state"].reason == "accelerate is not installed"
    """)


@pytest.mark.slow
def test_every_shim_applies_or_is_not_needed_on_the_pinned_libraries():
    done = run_python("-m", "ftsafe", "shims")
    rows = [line.split(maxsplit=1) for line in done.stdout.splitlines() if not line.startswith(" ")]
    assert {name for name, _ in rows} == set(ftsafe.status())
    assert [name for name, rest in rows if not rest.startswith(("active", "not needed"))] == [], done.stdout


PROGRAM = """
import json, multiprocessing, sys

def state():
    import ftsafe, tqdm.contrib.concurrent
    return ftsafe.status()["tqdm.class_lock"].state

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        is_gil_off = not getattr(sys, "_is_gil_enabled", lambda: True)()
        print(json.dumps([sys.argv[1:], state(), pool.apply(state), is_gil_off]))
    sys.exit(7)
"""


@pytest.mark.parametrize("target", [["my program.py"], ["-m", "my program"]])
def test_run_passes_arguments_and_status_and_covers_spawned_workers(tmp_path, target):
    (tmp_path / "my program.py").write_text(PROGRAM)
    arguments = ["--help", "-m", "two words", "--", ""]
    done = run_python("-m", "ftsafe", "run", *target, *arguments, cwd=tmp_path, env={"PYTHON_GIL": None})
    assert done.returncode == 7
    assert json.loads(done.stdout) == [arguments, "active", "active", FREE_THREADED]
    assert ("GIL is kept off" if FREE_THREADED else "GIL is on") in done.stderr


def test_run_lets_signals_reach_the_program(tmp_path):
    (script := tmp_path / "wait.py").write_text("import sys; print('ready', flush=True); sys.stdin.read()")
    command = [sys.executable, "-m", "ftsafe", "run", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"), [(["gone.py"], "no such script: gone.py"), ([], "name a script, or a module with -m")]
)
def test_run_refuses_bad_input_in_one_line(arguments, message):
    done = run_python("-m", "ftsafe", "run", *arguments)
    assert (done.returncode, done.stderr) == (2, f"ftsafe run: {message}\n")
