"""What ftsafe adds to starting Python and to importing the libraries. Each sample is a fresh interpreter."""

import os
import statistics
import subprocess
import sys

from harness import median_ratio, report

STARTUP_FILE = """
import site, sysconfig, time
folder = sysconfig.get_path("purelib")
began = time.perf_counter()
site.addpackage(folder, "ftsafe.pth", set())
"""
AUTO = "import time; began = time.perf_counter(); import ftsafe.auto"
LIBRARIES = """
import time
began = time.perf_counter()
import torch, accelerate
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM
"""


def duration(program):
    environment = {name: value for name, value in os.environ.items() if name != "FTSAFE_AUTO"}
    ending = "\nprint(time.perf_counter() - began, flush=True); import os; os._exit(0)"
    return float(subprocess.check_output([sys.executable, "-c", program + ending], env=environment))


def milliseconds(program):
    return f"{statistics.median(duration(program) for _ in range(21)) * 1e3:.2f} ms"


report("import ftsafe.auto", milliseconds(AUTO), "<= 20 ms")
report("interpreter start with FTSAFE_AUTO unset, added", milliseconds(STARTUP_FILE), "<= 1 ms")
ratio = median_ratio(lambda: duration("import ftsafe.auto" + LIBRARIES), lambda: duration(LIBRARIES), 9)
report("importing torch, accelerate and a transformers model, added", f"{ratio - 1:+.1%}", "<= 3%")
