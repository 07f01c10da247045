"""While dill reads a function's disassembly, another request's output is swallowed and taken for a part of it."""

import dis
import sys
from typing import Any
from unittest.mock import patch

from dill.detect import nestedglobals

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    stdout, disassemble = sys.stdout, dis.dis

    def bystander() -> None:
        trial.expect(sys.stdout is stdout, "a bystander's output goes to dill")
        print("LOAD_GLOBAL (bystander)", end="\r")

    def interrupted(*args: Any, **kwargs: Any) -> None:
        trial.interject(bystander).join()
        disassemble(*args, **kwargs)

    with patch.object(dis, "dis", interrupted):
        found = nestedglobals(lambda: sys)
    trial.expect_equal(found, ["sys"], "dill found other globals than the function has")
