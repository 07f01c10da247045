"""Set up a stack (a Python and its pinned libraries) and print the path of its interpreter.

    python3 tools/stack.py current|py313t|gil|py315|lint

Stacks live under $FTSAFE_STACKS, by default ~/.cache/ftsafe, and are reused while their requirements are unchanged.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("FTSAFE_STACKS") or Path.home() / ".cache" / "ftsafe").expanduser()
PYTHONS = {"current": "3.14t", "py313t": "3.13t", "gil": "3.12", "py315": "3.15", "lint": "3.12"}
CONDA_BUILDS = {
    "3.14t": "python=3.14.7=*_cp314t",
    "3.13t": "python=3.13.13=*_cp313t",
    "3.12": "python=3.12",
    "3.15": "python=3.15.*=*_cp315",
}
DESCRIBE = "import sys; print('%d.%d%s' % (*sys.version_info[:2], sys.abiflags))"


def run(*command: object) -> bool:
    """Run a step with its output on stderr: stdout carries the answer."""
    return subprocess.run([str(part) for part in command], stdout=sys.stderr).returncode == 0


def output(*command: object) -> str:
    try:
        done = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=300)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""


def find_uv() -> str:
    own = HOME / "uv" / "bin" / "uv"
    for candidate in ("uv", str(own)):
        if output(candidate, "--version"):
            return candidate
    if run(sys.executable, "-m", "venv", own.parent.parent) and run(own.with_name("pip"), "install", "-q", "uv"):
        return str(own)
    sys.exit("Install uv (pip install uv), then run this again.")


def find_python(version: str, uv: str) -> str:
    prefix = HOME / f"python-{version}"
    from_conda = str(prefix / "bin" / "python")
    for candidate in (from_conda, f"python{version}", "python3"):
        if output(candidate, "-c", DESCRIBE) == version:
            return output(candidate, "-c", "import sys; print(sys.executable)")
    output(uv, "python", "install", "--no-bin", version)
    if found := output(uv, "python", "find", "--system", version):
        return found
    for conda in filter(shutil.which, ("micromamba", "mamba", "conda")):
        if run(conda, "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", CONDA_BUILDS[version]):
            return from_conda
    sys.exit(
        f"Install Python {version} so that python{version} is on PATH, or install micromamba; then run this again."
    )


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def step(stamp: Path, state: str, failure: str, *command: object) -> None:
    """Run `command` unless it has already succeeded for this `state`."""
    if stamp.exists() and stamp.read_text() == state:
        return
    if not run(*command):
        sys.exit(failure)
    stamp.write_text(state)


def set_up(stack: str) -> Path:
    folder = HOME / stack
    python = folder / "bin" / "python"
    uv = find_uv()
    if output(python, "-c", DESCRIBE) != PYTHONS[stack]:
        print(f"Setting up the {stack} stack in {folder}", file=sys.stderr)
        if not run(uv, "venv", "-q", "--clear", "-p", find_python(PYTHONS[stack], uv), folder):
            sys.exit(f"Could not create {folder}.")

    install = (uv, "pip", "install", "-q", "-p", python)
    pins = [CHECKOUT / "requirements" / f"{name}.txt" for name in (stack, "testing")]
    needs_cargo = stack == "py313t" and not shutil.which("cargo")
    step(
        folder / "libraries.stamp",
        digest(*(file.read_text() for file in pins)),
        "Install Rust: cargo builds safetensors and tokenizers for 3.13t."
        if needs_cargo
        else f"Could not install {pins[0]}.",
        *(*install, "--compile-bytecode", "-r", pins[0]),
    )
    if stack != "lint":
        packaging = [CHECKOUT / "pyproject.toml", CHECKOUT / "setup.py", *sorted((CHECKOUT / "startup").iterdir())]
        step(
            folder / "ftsafe.stamp",
            digest(CHECKOUT, *(file.read_text() for file in packaging)),
            "Could not install ftsafe from this checkout.",
            *(*install, "--reinstall-package", "ftsafe", "-e", CHECKOUT),
        )
        # Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile ftsafe anew.
        run(python, "-m", "compileall", "-qq", CHECKOUT / "ftsafe", CHECKOUT / "stress")
    return python


if __name__ == "__main__":
    name = " ".join(sys.argv[1:]).strip().lower()
    if name not in PYTHONS:
        sys.exit(f"Unknown stack {name!r}: choose current, py313t, gil or py315.")
    print(set_up(name))
