"""`ftsafe doctor`. The libraries here are proxys, on an interpreter that sees nothing else."""

import json
import shutil
import subprocess
import sysconfig

import pytest

from ftsafe.diagnose.doctor.limits import known_crashes
from support import CHECKOUT, FREE_THREADED, run_python

pytestmark = pytest.mark.every_stack

EXTENSION = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "old_extension", 0, -1};
PyMODINIT_FUNC PyInit_old_extension(void) { return PyModule_Create(&definition); }
"""


@pytest.fixture
def doctor(tmp_path):
    """Runs the command in an empty virtual environment, with `tmp_path` for its libraries."""
    assert run_python("-m", "venv", "--without-pip", tmp_path / "venv").returncode == 0

    def run(*arguments, **variables):
        command = [tmp_path / "venv" / "bin" / "python", "-m", "ftsafe", "doctor", *arguments]
        environment = {"PYTHONPATH": f"{CHECKOUT}:{tmp_path}", **variables}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if arguments else done.stdout

    return run


def test_it_works_with_no_library(doctor):
    found = doctor("--json")
    assert (found["format"], found["free_threaded"], found["gil_enabled"]) == (1, FREE_THREADED, not FREE_THREADED)
    assert {"state": "not needed", "reason": "accelerate is not installed"}.items() <= found["shims"][0].items()
    assert found["problems"] == found["gil_enablers"] == found["known_crashes"] == []
    assert "there is nothing to protect yet" in doctor()


@pytest.mark.skipif(not FREE_THREADED or not shutil.which("cc"), reason="needs a free-threaded build and a compiler")
def test_it_names_the_extension_that_turns_the_gil_on(doctor, tmp_path):
    build = ["cc", "-shared", "-fPIC", "-xc", "-", f"-I{sysconfig.get_path('include')}", "-o", "old_extension.so"]
    subprocess.run(build, input=EXTENSION, text=True, cwd=tmp_path, check=True)
    (tmp_path / "accelerate.py").write_text("print('hello')\nimport old_extension")
    assert "old_extension turns it on, when you import accelerate" in doctor()
    assert doctor("--json")["gil_enabled"]
    kept_off = doctor("--json", PYTHON_GIL="0")
    assert not kept_off["gil_enabled"]
    assert kept_off["gil_enablers"] == [{"extension": "old_extension", "imported_by": "accelerate"}]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("raise OSError('no libfoo')", "accelerate does not import: OSError: no libfoo"),
        ("import os; os.abort()", "was importing accelerate and was killed by signal 6"),
    ],
)
def test_a_broken_library_is_a_finding(doctor, tmp_path, source, problem):
    (tmp_path / "accelerate.py").write_text(source)
    assert problem in doctor("--json")["problems"][0]["what"]


@pytest.mark.parametrize(
    ("torch", "free_threaded", "active", "count"),
    [
        ("2.9.1+cu128", True, [], 1),
        ("2.9.1", False, [], 0),
        ("2.12.0", True, [], 0),
        ("2.16.0", True, ["torch.compile_on_threads"], 1),
    ],
)
def test_known_crashes(torch, free_threaded, active, count):
    assert len(list(known_crashes({"torch": torch}, free_threaded, active))) == count


@pytest.mark.slow
def test_no_shim_fails_on_the_pinned_libraries():
    found = json.loads(run_python("-m", "ftsafe", "doctor", "--json").stdout)
    assert found["problems"] == []
    assert [shim for shim in found["shims"] if shim["state"] not in ("active", "not needed")] == []
