"""The simulated device cannot be removed, so each file of tests on it runs in a process of its own."""

from pathlib import Path

import pytest

from support import run_python

FILES = sorted((Path(__file__).parent / "isolated").glob("*.py"))


@pytest.mark.every_stack
@pytest.mark.slow
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_in_a_process_of_its_own(file):
    done = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", file)
    assert done.returncode == 0, done.stdout + done.stderr
