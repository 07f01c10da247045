"""What ftsafe adds to starting Python and to importing the libraries. Each sample is a fresh interpreter."""

import compileall
import os
import statistics
import subprocess
import sys
from pathlib import Path

from harness import median_ratio, report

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


def duration(program, *options):
    environment = {name: value for name, value in os.environ.items() if name != "FTSAFE_AUTO"}
    ending = "\nprint(time.perf_counter() - began, flush=True); import os; os._exit(0)"
    return float(subprocess.check_output([sys.executable, *options, "-c", program + ending], env=environment))


def milliseconds(program, *options):
    return f"{statistics.median(duration(program, *options) for _ in range(21)) * 1e3:.2f} ms"


compileall.compile_dir(PACKAGE, quiet=1)  # as pip does, even under PYTHONDONTWRITEBYTECODE
report("import ftsafe.auto", milliseconds(AUTO, "-S"), "<= 20 ms")
report("interpreter start with FTSAFE_AUTO unset, added", milliseconds(STARTUP_FILE), "<= 1 ms")
ratio = median_ratio(lambda: duration("import ftsafe.auto" + LIBRARIES), lambda: duration(LIBRARIES), 9)
report("importing torch, accelerate and a transformers model, added", f"{ratio - 1:+.1%}", "<= 3%")
