"""What ftsafe adds to starting Python and to importing the libraries. Each sample is a fresh interpreter."""

import compileall
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import estimate, median_ratio, report

import ftsafe

PACKAGE = Path(ftsafe.__file__).parent
STARTUP_FILE = """
import site, sysconfig, time
folder = sysconfig.get_path("purelib")
began = time.perf_counter()
site.addpackage(folder, "ftsafe.pth", set())
"""
# Run with -S, because an editable install's finder has already paid for much of the standard library.
AUTO = f"""
import site, sys, time
sys.path.append({str(PACKAGE.parent)!r})
began = time.perf_counter()
import ftsafe.auto
"""
LIBRARIES = """
import time
began = time.perf_counter()
import torch, accelerate
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM
"""
SHIMMED_LIBRARIES = LIBRARIES.replace("import torch", "import ftsafe.auto, torch")


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "FTSAFE_AUTO"}
    *launcher, program = command
    ending = "\nprint(time.perf_counter() - began, flush=True); import os; os._exit(0)"
    return subprocess.run(
        [*launcher, "-c", program + ending], env=environment, capture_output=True, text=True, check=True
    )


def duration(program, *options):
    return float(run(sys.executable, *options, program).stdout)


def instructions(program):
    cachegrind = ["valgrind", "--tool=cachegrind", "--cache-sim=no", f"--cachegrind-out-file={os.devnull}"]
    return int(re.search(r"I +refs: +([\d,]+)", run(*cachegrind, sys.executable, program).stderr)[1].replace(",", ""))


def milliseconds(program, *options):
    return f"{estimate(duration(program, *options) * 1e3 for _ in range(41)):.2f} ms"


compileall.compile_dir(PACKAGE, quiet=1)  # as pip does, even under PYTHONDONTWRITEBYTECODE
report("import ftsafe.auto", milliseconds(AUTO, "-S"), "<= 10 ms")
report("interpreter start with FTSAFE_AUTO unset, added", milliseconds(STARTUP_FILE), "<= 1 ms")
if shutil.which("valgrind"):  # in time, the noise is larger than the target
    with ThreadPoolExecutor(2) as pool:
        shimmed, stock = pool.map(instructions, [SHIMMED_LIBRARIES, LIBRARIES])
    report("importing the libraries, instructions added", f"{shimmed / stock - 1:+.1%}", "<= 3%")
else:
    ratio = median_ratio(lambda: duration(SHIMMED_LIBRARIES), lambda: duration(LIBRARIES), 9)
    report("importing the libraries, time added", f"{ratio - 1:+.1%}", "<= 3%")
