"""Run real packages' usual jobs from several threads, and compare the results and the time with a serial run.

Each job runs in three processes: on the stock libraries, with the one line, and under the race detector. It fails if
the one line gives a wrong result that the detector does not report, or if the detector flags a right one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from stack import CHECKOUT, HOME, digest, find_uv, set_up, step

JOBS = CHECKOUT / "tools" / "client_jobs"
STACKS = {"whisper": "gil", "ultralytics": "py315", "gradio": "py315", "langchain": "py315"}
"""For the packages that cannot be installed beside the default stack."""
QUICK = ("timm", "datasets")
LIMIT = 600


def install(stack):
    """Return the stack's Python, and a folder with the packages. Inside a stack they would change what it does."""
    python, folder = set_up(stack), HOME / "clients" / stack
    folder.mkdir(parents=True, exist_ok=True)
    pins = [CHECKOUT / "requirements" / name for name in (f"clients-{stack}.txt", "clients.txt")]
    command = find_uv(), "pip", "install", "-q", "--no-deps", "-p", python, "--target", folder / "site-packages"
    state = digest(*(file.read_text() for file in pins))
    step(folder / "stamp", state, f"Could not install {pins[0]}.", *command, "-r", pins[0])
    return python, folder / "site-packages"


def run(name, side, python, packages):
    """Return what the job wrote, with the detector's findings, or exit with its output."""
    with tempfile.TemporaryDirectory() as scratch:
        result, races = Path(scratch, "result.json"), Path(scratch, "races.json")
        launcher = ["-m", "ftsafe", "run", "--detect", "--json", races] * (side == "detector")
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(packages)]))
        environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        environment.pop("PYTHON_GIL", None)
        if side == "stock" and name not in STACKS:  # triton would turn the GIL on
            environment["PYTHON_GIL"] = "0"
        command = [python, *launcher, JOBS / "run.py", name, side, result]
        done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True, timeout=LIMIT)
        if not result.exists():
            raise RuntimeError(
                f"{side}: exit status {done.returncode}\n{done.stderr.partition('nanobind: leaked')[0][-2000:]}"
            )
        return json.loads(result.read_text()) | (json.loads(races.read_text()) if races.exists() else {})


def check(name, python, packages):
    """Print a line for the job, and return whether it passed."""
    stock, shimmed, watched = (run(name, side, python, packages) for side in ("stock", "ftsafe", "detector"))
    wrong = [
        [got for got, want in zip(side["threads"], stock["serial"], strict=True) if got != want]
        for side in (stock, shimmed)
    ]
    print(
        f"{name}: {len(wrong[0])} of {len(stock['serial'])} wrong on stock threads, {len(wrong[1])} with the one line; "
        f"{len(watched['races'])} races; serial {stock['serial_seconds']:.2f} s, "
        f"stock {stock['seconds']:.2f} s, one line {shimmed['seconds'] / stock['seconds']:.2f}x of that"
    )
    notes = [f"wrong: {each}" for each in wrong[1][:1]] + [f"takes turns: {each}" for each in shimmed["turns"]]
    notes += [f"{race['message']} {[each['stack'][:1] for each in race['accesses']]}" for race in watched["races"]]
    print(*(f"  {note}\n" for note in notes + watched["problems"]), sep="", end="", flush=True)
    return bool(wrong[1]) == bool(watched["races"]) and not watched["problems"]


def main():
    names = sorted(file.stem.removesuffix("_job") for file in JOBS.glob("*_job.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", type=str.lower, help=f"some of {', '.join(names)}; all by default")
    parser.add_argument("--quick", action="store_true", help=f"only {' and '.join(QUICK)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"there is no job named {', '.join(sorted(unknown))}")
    chosen = arguments.names or (QUICK if arguments.quick else names)
    installed = {stack: install(stack) for stack in {STACKS.get(name, "current") for name in chosen}}
    failed = []
    for name in chosen:
        try:
            has_passed = check(name, *installed[STACKS.get(name, "current")])
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            has_passed = print(f"{name}: {error}", flush=True)
        failed += [name] * (not has_passed)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
