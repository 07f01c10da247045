import threading
from contextlib import contextmanager

import pytest

import ftsafe
from ftsafe._models.calls import models
from support import LIMIT, SHARING_SHIMS, spawn, wait_until


@pytest.fixture
def gated():
    """The sharing shims on, for one test, which must leave nobody inside a model."""
    with ftsafe.patched(only=SHARING_SHIMS):
        yield
    wait_until(lambda: not models.holders and not models.queue)


@pytest.fixture
def covered(shims):
    """The same with every shim."""
    yield
    wait_until(lambda: not models.holders and not models.queue)


@pytest.fixture
def parked():
    """`with parked(layer, call) as future`: another thread's `call` stands still at `layer` until the block ends."""

    @contextmanager
    def park(layer, call):
        arrived, go_on = threading.Event(), threading.Event()

        def stand_still(*_):
            if not arrived.is_set():
                arrived.set()
                assert go_on.wait(LIMIT)

        with layer.register_forward_pre_hook(stand_still) as hook:
            future = spawn(call)
            wait_until(lambda: arrived.is_set() or future.done())
            try:
                assert arrived.is_set(), future.result()
                yield future
            finally:
                hook.remove()  # while all stand still: stock torch fails in a call that reads the hooks meanwhile
                go_on.set()
            future.result(LIMIT)

    return park


@pytest.fixture
def queued():
    """Start a job on another thread, see that it has to wait for its turn, and return its Future."""

    def start(job):
        before = len(models.queue)
        future = spawn(job)
        wait_until(lambda: len(models.queue) > before or future.done())
        assert not future.done(), future.exception() or "it did not wait"
        return future

    return start
