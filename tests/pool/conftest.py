import threading

import pytest

import ftsafe
from support import LIMIT


@pytest.fixture
def hold():
    """`hold(executor)` keeps a worker busy until `hold.release.set()`, and returns that task's future."""

    def occupy(executor):
        started = threading.Event()
        future = executor.submit(lambda: (started.set(), occupy.release.wait(LIMIT)))
        assert started.wait(LIMIT)
        return future

    occupy.release = threading.Event()
    return occupy


@pytest.fixture
def make_pool(hold):
    pools = []

    def make(workers=1, **options):
        pools.append(ftsafe.DevicePool({"cpu": workers}, **options))
        return pools[-1]

    yield make
    hold.release.set()
    for pool in pools:
        pool.shutdown(cancel_futures=True)
