from pathlib import Path

import pytest

from support import EFFORT, run_python

# Internal, and meant for floats: given integers it rounds in another order.
ROUND_DIFFERENTLY = {"native_dropout_backward"}


@pytest.mark.slow
@pytest.mark.every_stack
@pytest.mark.timeout(180 * EFFORT)
def test_every_operator_under_default_dtype_gives_stocks_tensor():
    dtypes = ["bfloat16", "float16", "float64"][:EFFORT]
    done = run_python(Path(__file__).with_name("every_operator.py"), EFFORT, *dtypes, timeout=170 * EFFORT)
    assert done.returncode == 0, done.stderr
    *differences, total = done.stdout.splitlines()
    assert [line[:600] for line in differences if line.split()[1] not in ROUND_DIFFERENTLY] == []
    assert int(total.split()[0]) > 600
