"""Helpers that tests share."""

import os
import re
import subprocess
import sys
import sysconfig
import textwrap
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import pytest

from ftsafe._sync import request

CHECKOUT = Path(__file__).resolve().parent.parent
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
LIMIT = 30
"""Seconds to wait for something that must happen."""
EFFORT = int(os.environ.get("FTSAFE_TEST_EFFORT", "1"))
"""How many times more examples than in CI the generated tests try."""
NO_STALLS = pytest.mark.filterwarnings("error:.*has stood idle:ftsafe.FtsafeWarning")
"""Or a call that should run beside a parked one would pass by waiting it out."""
SHARING_SHIMS = [
    *("tokenizers", "transformers.chat_template", "accelerate.offload_hooks", "accelerate.offload_index"),
    *(f"transformers.shared_{name}" for name in ("tokenizer", "model", "pipeline")),
    *("peft.shared_model", "peft.adapter_blocks", "diffusers.shared_model", "diffusers.shared_pipeline"),
]


def spawn(function, *args, **kwargs):
    """Run `function` on a new thread that inherits no scope, and return its Future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    with request.seeing(()):
        threading.Thread(target=run, daemon=True).start()
    return future


def elsewhere(function, *args, **kwargs):
    """Return what `function` gives on a bystander's thread."""
    return spawn(function, *args, **kwargs).result(LIMIT)


def wait_until(condition):
    """Poll for a state that no event announces, such as a thread having queued at a gate."""
    deadline, pause = time.monotonic() + LIMIT, threading.Event()
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        pause.wait(0.001)


def printed(page, words):
    """Return the one block of code on a page of the manual that has `words` in it."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", (CHECKOUT / "docs" / f"{page}.md").read_text(), re.MULTILINE | re.DOTALL)
    [block] = [block for block in blocks if words in block]
    return block


def run_python(*arguments, env=None, cwd=None, timeout=170):
    """Run a fresh interpreter. A None in `env` removes that variable."""
    environment = {name: value for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=timeout)


def run_program(source, **options):
    """Run `source` in a fresh interpreter, which must succeed, and return its output."""
    done = run_python("-c", textwrap.dedent(source), **options)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout.strip()


def unordered(*jobs):
    """Run each job on a thread of its own, one after another, by a means that the race detector does not follow."""
    turns = [os.pipe() for _ in range(len(jobs) + 1)]

    def in_turn(number):
        os.read(turns[number][0], 1)
        try:
            return jobs[number]()
        finally:
            os.write(turns[number + 1][1], b".")

    futures = [spawn(in_turn, number) for number in range(len(jobs))]
    os.write(turns[0][1], b".")
    results = [future.result(LIMIT) for future in futures]
    for end in (end for turn in turns for end in turn):
        os.close(end)
    return results
