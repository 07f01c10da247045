"""With the one line and no variable, the GIL stays off."""

import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec

import pytest

from support import FREE_THREADED, run_python

pytestmark = [
    pytest.mark.every_stack,
    pytest.mark.skipif(not FREE_THREADED or not find_spec("triton"), reason="needs a free-threaded build, and triton"),
]
needs_a_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

PLAIN = {"PYTHON_GIL": None, "FTSAFE_AUTO": None}
PROGRAM = """
import ftsafe.auto
import multiprocessing, sys

def gil():
    import triton.language
    return sys._is_gil_enabled()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(gil(), pool.apply(gil))
"""
EXTENSION = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "NAME", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_NAME(void) { return PyModule_Create(&definition); }
"""
COMPILES = """
import ftsafe.auto
import gc, sys, triton, triton.language as tl
from concurrent.futures import ThreadPoolExecutor
from triton.backends.compiler import GPUTarget

@triton.jit
def fill(out, SIZE: tl.constexpr):
    tl.store(out + tl.arange(0, SIZE), 1.0)

def ptx(size):
    source = triton.compiler.ASTSource(fill, {"out": "*fp32", "SIZE": "constexpr"}, {"SIZE": size})
    return triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["ttir"]

with ThreadPoolExecutor(4) as pool:
    print(all(f"tensor<{2**n}x" in text for n, text in enumerate(pool.map(ptx, [2, 4, 8, 16]), 1)))
assert triton.runtime.jit.mangle_type(1.5) == "fp32"
print(sys._is_gil_enabled(), gc.isenabled())
"""


@pytest.mark.parametrize("way", [["program.py"], ["-m", "program"], ["-m", "ftsafe", "run", "program.py"]])
def test_it_stays_off_in_the_program_and_its_spawned_workers(tmp_path, way):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = run_python(*way, cwd=tmp_path, env=PLAIN)
    assert done.stdout == "False False\n" and "Warning" not in done.stderr, done.stderr


def test_python_gil_wins_in_silence():
    done = run_python("-c", "import ftsafe.auto, sys, triton; print(sys._is_gil_enabled())", env={"PYTHON_GIL": "1"})
    assert done.stdout == "True\n" and "Warning" not in done.stderr


def test_a_line_that_comes_too_late_says_so():
    done = run_python("-c", "import triton, ftsafe.auto", env=PLAIN)
    assert (
        "Importing triton._C.libtriton turned the GIL on" in done.stderr and "before the other imports" in done.stderr
    )


@needs_a_compiler
@pytest.mark.parametrize("order", ["ftsafe.auto, cuda_utils, another", "cuda_utils, ftsafe.auto, another"])
def test_another_extension_is_not_vouched_for_and_is_named_once(tmp_path, order):
    for name in ("cuda_utils", "another"):
        build = ["cc", "-shared", "-fPIC", "-xc", "-", f"-I{sysconfig.get_path('include')}", "-o", f"{name}.so"]
        subprocess.run(build, input=EXTENSION.replace("NAME", name), text=True, cwd=tmp_path, check=True)
    done = run_python("-c", f"import sys, {order}; print(sys._is_gil_enabled())", cwd=tmp_path, env=PLAIN)
    assert done.stdout == "True\n" and done.stderr.count("FtsafeWarning") == 1
    assert "Importing cuda_utils turned the GIL on" in done.stderr


@needs_a_compiler
def test_what_triton_builds_for_a_launch_leaves_it_off(tmp_path):
    program = f"""import ftsafe.auto, sys, triton.runtime.build as build
print(build.compile_module_from_src({EXTENSION.replace("NAME", "cuda_utils")!r}, "cuda_utils").__name__)
print(sys._is_gil_enabled())"""
    done = run_python("-c", program, env={**PLAIN, "TRITON_CACHE_DIR": str(tmp_path)})
    assert done.stdout.split() == ["cuda_utils", "False"], done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="triton ships ptxas for Linux")
def test_threads_compile_kernels(tmp_path):
    (tmp_path / "program.py").write_text(COMPILES)
    done = run_python("program.py", cwd=tmp_path, env={**PLAIN, "TRITON_CACHE_DIR": str(tmp_path)})
    assert done.stdout.split() == ["True", "False", "True"], done.stderr
