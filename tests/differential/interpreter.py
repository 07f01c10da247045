"""Runs the programs that arrive on standard input, and answers each with what it saw.

Started once on the stock libraries and once with FTSAFE_AUTO=1. A program reports through `see` and `attempt`.
"""

import gc
import importlib.util
import json
import os
import re
import sys
import threading
import traceback
import warnings
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import accelerate  # noqa: F401
import cloudpickle  # noqa: F401
import dill  # noqa: F401
import torch
from transformers import ByT5Tokenizer, PreTrainedModel, PreTrainedTokenizerFast  # noqa: F401

HAS_FTSAFE = "ftsafe._patching.registry" in sys.modules
LIMIT = 30
seen = []
pause = threading.local()


def described(value):
    if isinstance(value, torch.Tensor):
        return [type(value).__name__, str(value.dtype), None if value.is_meta else value.tolist(), value.requires_grad]
    if hasattr(type(value), "items"):
        return [type(value).__name__, {str(key): described(item) for key, item in value.items()}]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(described, value)]
    return re.sub("0x[0-9a-f]+", "", repr(value))


def see(*values):
    seen.append(described(values))


def outcome(function):
    try:
        return described(function())
    except Exception as error:
        # Why an object cannot be pickled is worded by the first obstacle, which depends on the order of the walk.
        is_pickling = re.search("ickl|local object", repr(error))
        return ["raised", type(error).__name__, "" if is_pickling else described(str(error))]


def attempt(function):
    seen.append(outcome(function))


def midway():
    """Where a program's first call stands still while its second runs."""
    if events := vars(pause).pop("events", None):
        events[0].set()
        assert events[1].wait(LIMIT)


def together(first, second):
    """Under ftsafe the two calls overlap. On stock they run in turn, which gives the results that they must have."""
    arrived, go_on = threading.Event(), threading.Event()

    def start(function, events):
        def run():
            pause.events = events
            future.set_result(outcome(function))
            arrived.set()

        future = Future()
        (thread := threading.Thread(target=run, daemon=True)).start()
        return thread, future

    if not HAS_FTSAFE:
        go_on.set()
    calls = [start(first, (arrived, go_on))]
    assert arrived.wait(LIMIT)
    if not HAS_FTSAFE:
        calls[0][0].join(LIMIT)
    calls.append(start(second, None))
    while HAS_FTSAFE and calls[1][0].is_alive() and not sys.modules["ftsafe._sync.waits"].graph.contended:
        calls[1][0].join(0.001)
    go_on.set()
    for thread, future in calls:
        thread.join(LIMIT)
        seen.append(future.result(0))


@contextmanager
def default_dtype(dtype):
    if HAS_FTSAFE:
        with sys.modules["ftsafe"].default_dtype(dtype):
            yield
        return
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def run(source, path):
    path.write_text(source)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("program", path))
    helpers = (see, attempt, midway, together, default_dtype)
    vars(sys.modules["builtins"]).update({helper.__name__: helper for helper in helpers})
    sys.modules["program"] = module
    torch.manual_seed(0)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception:
        seen.append(["the program failed", traceback.format_exc()])


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    if HAS_FTSAFE:
        warnings.simplefilter("error", importlib.import_module("ftsafe._errors").FtsafeWarning)
    print(json.dumps(HAS_FTSAFE), file=answers, flush=True)
    for number, line in enumerate(sys.stdin):
        gc.freeze()  # so that a program's collections walk only its own objects
        run(json.loads(line), Path(sys.argv[1], f"program{number}.py"))
        print(json.dumps(seen), file=answers, flush=True)
        seen.clear()


main()
