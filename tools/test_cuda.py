"""Build the stub CUDA runtime for this stack's torch, and run tests/cuda on it with one device and with two.

With a command after `--`, run that on the stub instead.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from stack import CHECKOUT, digest

SOURCE = CHECKOUT / "tests" / "cuda" / "runtime.c"
PACKAGES = Path(sysconfig.get_paths()["purelib"])
HEADERS = [PACKAGES / "nvidia" / "cu13" / "include", PACKAGES / "triton" / "backends" / "nvidia" / "include"]
LIBRARIES = [
    PACKAGES / "torch" / "lib" / f"lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")
]


def why_not():
    if sys.platform != "linux" or not (shutil.which("cc") and shutil.which("nm")):
        return "it needs Linux, a C compiler and nm"
    if not all(path.exists() for path in (*LIBRARIES, HEADERS[0] / "cuda_runtime_api.h")):
        return "this stack's torch is not the wheel for CUDA 13"
    return ""


def build():
    stub = Path(
        sys.prefix, f"stub-cuda-{digest(SOURCE.read_text(), [each.stat().st_size for each in LIBRARIES])[:12]}.so"
    )
    if not stub.exists():
        symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *LIBRARIES], text=True)
        needed = set(re.findall(r"\b(?:__cuda|cuda|cublas|cu(?!File))[A-Z]\w*", symbols))
        others = "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in sorted(needed))
        # It takes the driver's name, which torch also loads by hand.
        options = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{each}" for each in HEADERS)]
        subprocess.run(["cc", *options, "-o", stub, SOURCE, "-xc", "-"], input=others, text=True, check=True)
    return stub


def main():
    if reason := why_not():
        print(f"The tests on the stub CUDA runtime were SKIPPED: {reason}.")
        return 0
    environment, arguments = {**os.environ, "LD_PRELOAD": str(build())}, sys.argv[1:]
    if arguments[:1] == ["--"]:
        return subprocess.run(arguments[1:], env=environment).returncode
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", SOURCE.parent, *arguments]
    runs = [subprocess.Popen(command, env={**environment, "STUB_CUDA_DEVICES": count}) for count in "12"]
    return max(abs(run.wait()) for run in runs)


if __name__ == "__main__":
    sys.exit(main())
