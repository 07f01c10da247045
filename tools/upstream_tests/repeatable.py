"""A pytest plugin that gives both sides of the comparison the same tests and the same random numbers."""

import multiprocessing
import os
import random
import sys
import zlib

import pytest

# From Python 3.14 each DataLoader worker would otherwise import torch afresh, which takes these tests many minutes.
multiprocessing.set_start_method("fork")


def pytest_configure():
    if ("ftsafe._patching.registry" in sys.modules) != (os.environ["FTSAFE_AUTO"] == "1"):
        raise pytest.UsageError("FTSAFE_AUTO had no effect, so the two sides would not differ")


def pytest_collection_modifyitems(items):
    one_in = int(os.environ["UPSTREAM_ONE_IN"])
    items[:] = [item for item in items if zlib.crc32(item.name.encode()) % one_in == 0]


def pytest_runtest_setup():
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
