import shutil
import subprocess

import pytest

from support import run_program

pytestmark = pytest.mark.every_stack

NVML_STUB = """
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 2; return 0; }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stub NVML library")
def test_accelerate_gives_its_stock_answers_without_writing_the_environment(tmp_path):
    """One program for all of it, since an audit hook and a loaded library cannot be removed."""
    library = tmp_path / "libnvidia-ml.so.1"
    compiler = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-x", "c", "-", "-o", library]
    subprocess.run(compiler, input=NVML_STUB, text=True, check=True)
    run_program(
        f"""
        import ctypes, os, sys
        ctypes.CDLL({str(library)!r})
        import ftsafe, torch
        from accelerate import Accelerator
        from accelerate.utils import TorchDynamoPlugin, is_cuda_available

        writes, driver_calls = [], []
        sys.addaudithook(lambda event, args: event in ("os.putenv", "os.unsetenv") and writes.append(args))
        torch._C._cuda_getDeviceCount = lambda: driver_calls.append(1) or 0

        def measure():
            writes.clear()
            Accelerator(cpu=True)
            driver_calls.clear()
            answers = is_cuda_available(), TorchDynamoPlugin().to_kwargs()
            assert not driver_calls and not torch.cuda.is_initialized()
            return answers, len(writes)

        Accelerator(cpu=True)
        stock, stock_writes = measure()
        assert stock == (True, {{"mode": "max-autotune"}}) and stock_writes > 10, (stock, stock_writes)
        ftsafe.install()
        assert measure() == (stock, 0), writes
        assert not torch.cuda.is_available()  # torch's own check still asks the driver

        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert not is_cuda_available()
        """,
        env={"ACCELERATE_DYNAMO_MODE": "max-autotune", "CUDA_VISIBLE_DEVICES": None},
    )
