from pathlib import Path

import pytest

from support import EFFORT, run_python

# Given integers, these two do a part of their arithmetic before they promote, so the last bit can differ.
ROUND_DIFFERENTLY = {"nn.functional.softsign", "native_dropout_backward"}


@pytest.mark.every_stack
@pytest.mark.timeout(180 * EFFORT)
def test_every_operator_under_default_dtype_gives_stocks_tensor():
    dtypes = ["bfloat16", "float16", "float64"][:EFFORT]
    done = run_python(Path(__file__).with_name("every_operator.py"), EFFORT, *dtypes, timeout=170 * EFFORT)
    assert done.returncode == 0, done.stderr
    *differences, total = done.stdout.splitlines()
    assert [line[:600] for line in differences if line.split()[1] not in ROUND_DIFFERENTLY] == []
    assert int(total.split()[0]) > 600
