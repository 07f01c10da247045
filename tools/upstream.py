"""Run accelerate's and transformers' own tests with and without FTSAFE_AUTO=1, and compare the outcomes.

    python tools/upstream.py [WORD ...]      only the test files whose path has one of the words

The tests come from the source distributions of the installed versions, downloaded beside the stacks.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from stack import CHECKOUT, HOME, find_uv

FOLDER = HOME / "upstream"
SUITES = {"accelerate": "tests/test_*.py", "transformers": "tests/test_monkey_patching.py"}
# These launch the example scripts, which download data sets.
LEFT_OUT = {"test_examples.py"}
# From Python 3.14 each DataLoader worker would otherwise import torch afresh, which takes these tests many minutes.
PYTEST = "import multiprocessing, pytest; multiprocessing.set_start_method('fork'); pytest.main()"


def source_of(library):
    release = f"{library}-{version(library)}"
    if not (FOLDER / release).exists():
        options = ["-q", "--no-deps", "--no-binary", library, "-d", FOLDER, f"{library}=={version(library)}"]
        subprocess.run([find_uv(), "tool", "run", "-q", "pip", "download", *options], check=True)
        with tarfile.open(FOLDER / f"{release}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    return FOLDER / release


def start(file, is_shimmed, scratch):
    """The two sides run at once, so each gets a folder and a rendezvous port of its own."""
    scratch.mkdir()
    (scratch / "tests").symlink_to(file.parent)  # some tests name their fixtures from the project's root
    environment = {
        **os.environ,
        "FTSAFE_AUTO": str(int(is_shimmed)),
        "PYTHONPATH": str(FOLDER / "packages"),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTEST_XDIST_WORKER": f"gw{int(is_shimmed) + 1}",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    options = [
        "-q",
        "-p",
        "no:cacheprovider",
        "--noconftest",
        "-c",
        os.devnull,
        "--timeout=120",
        "--junitxml=report.xml",
    ]
    command = [sys.executable, "-c", PYTEST, *options, f"--rootdir={file.parent}", file]
    return subprocess.Popen(command, cwd=scratch, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def outcomes_in(report):
    if not report.exists():
        return {"the whole file": "crashed"}
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        marks = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        outcomes[f"{case.get('classname')}.{case.get('name')}"] = marks[0] if marks else "passed"
    return outcomes


def main(words):
    FOLDER.mkdir(parents=True, exist_ok=True)
    install = ["pip", "install", "-q", "--no-deps", "-p", sys.executable, "--target", FOLDER / "packages"]
    subprocess.run([find_uv(), *install, "-r", CHECKOUT / "requirements" / "upstream.txt"], check=True)
    files = [file for library, pattern in SUITES.items() for file in sorted(source_of(library).glob(pattern))]
    total, differing = Counter(), 0
    for file in files:
        if file.name in LEFT_OUT or (words and not any(word in str(file) for word in words)):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            sides = [Path(scratch, name) for name in ("stock", "ftsafe")]
            for process in [start(file, side.name == "ftsafe", side) for side in sides]:
                process.wait()
            stock, shimmed = (outcomes_in(side / "report.xml") for side in sides)
        total.update(stock.values())
        print(f"{file.relative_to(FOLDER)}: {dict(Counter(stock.values()))}", flush=True)
        for test in sorted({*stock, *shimmed}):
            if stock.get(test) != shimmed.get(test):
                differing += 1
                print(f"  DIFFERS {test}: {stock.get(test)} on stock, {shimmed.get(test)} under ftsafe", flush=True)
    print(f"On stock: {dict(total)}. Outcomes that differ under ftsafe: {differing}.")
    return 1 if differing or not total["passed"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
