"""A wheel and a git install each run the stress suite and the detector, outside the checkout, with no ML library."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support import CHECKOUT

SCENARIO = """
'''Nothing is shared, so nothing races.'''
def scenario(trial):
    trial.hammer(lambda number: trial.expect(number >= 0, "impossible"))
"""


RACY = """
import os, threading
for mode in "ab":
    threading.Thread(target=lambda mode=mode: os.environ.update(MODE=mode)).start()
"""


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=170, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_from_outside_the_checkout(tmp_path, route):
    source = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).splitlines():
        if (CHECKOUT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, source / name)
    venv.create(tmp_path / "venv", with_pip=True, symlinks=True)
    python = tmp_path / "venv" / "bin" / Path(sys.executable).name
    if route == "wheel":
        run(python, "-m", "pip", "wheel", "-w", tmp_path, source)
        requirement = next(tmp_path.glob("ftsafe-*.whl"))
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
            run("git", *step.split(), cwd=source)
        requirement = f"git+file://{source}"
    run(python, "-m", "pip", "install", requirement)
    shutil.rmtree(source)

    command = python.with_name("ftsafe")
    (tmp_path / "mine.py").write_text(SCENARIO)
    report = run(command, "stress", "mine.py", "accelerate.environment", "--seconds", "0.1", cwd=tmp_path)
    assert "not reproduced" in report
    assert "skipped" in report
    (tmp_path / "racy.py").write_text(RACY)
    assert "MODE" in run(command, "run", "--detect", "racy.py", cwd=tmp_path, status=66)
    packages = next((tmp_path / "venv").glob("lib/*/site-packages"))
    assert {"ftsafe.pth", "ftsafe.start"} <= {file.name for file in packages.iterdir()}
    assert (packages / "ftsafe" / "py.typed").exists()
    assert not (packages / "stress").exists()
