"""The gate's kernels and the simulated device cannot be removed, so their tests run in processes of their own."""

from pathlib import Path

import pytest

from support import FREE_THREADED, run_python

ISOLATED = Path(__file__).parent / "isolated"


@pytest.mark.parametrize(
    "file", [pytest.param("on_simulated_device.py", marks=[pytest.mark.every_stack, pytest.mark.slow]), "on_cpu_key.py"]
)
def test_in_a_process_of_its_own(file):
    done = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", ISOLATED / file)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("gil", ["0", "1"])
def test_ddp_over_gloo_trains_through_the_gate_as_on_stock(tmp_path, gil):
    done = run_python(ISOLATED / "ddp.py", tmp_path, env={"PYTHON_GIL": gil if FREE_THREADED else None})
    assert done.returncode == 0, done.stdout + done.stderr
