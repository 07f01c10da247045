import json
import os
import subprocess
import sys
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def same_as_stock(tmp_path_factory):
    """Run a program's source with and without ftsafe, require that it sees the same, and return what that was."""

    def start(is_on):
        command = [sys.executable, Path(__file__).with_name("interpreter.py"), tmp_path_factory.mktemp("programs")]
        environment = {**os.environ, "FTSAFE_AUTO": str(is_on), "PYTHONHASHSEED": "0", "HF_HUB_OFFLINE": "1"}
        process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    def answers():
        return [json.loads(side.stdout.readline() or '"the interpreter died"') for side in sides]

    def compare(source):
        for side in sides:
            print(json.dumps(source), file=side.stdin, flush=True)
        stock, shimmed = answers()
        assert stock and stock[-1][0] != "the program failed", f"{stock[-1:]}\nin{source}"
        for expected, found in zip_longest(stock, shimmed):
            assert found == expected, f"on stock {expected}\nwith ftsafe {found}\nin{source}"
        return stock

    with ExitStack() as stack:
        sides = start(0), start(1)
        assert answers() == [False, True]
        yield compare
