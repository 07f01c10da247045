import pytest

from ftsafe._sync.waits import graph
from support import wait_until


@pytest.fixture(autouse=True)
def no_looks(monkeypatch):
    """Waiters never wake by themselves, so that a lost wake-up is a failure. Nobody may be left waiting."""
    monkeypatch.setenv("FTSAFE_STALL_TIMEOUT", "inf")
    yield
    try:
        wait_until(lambda: not graph.waits and not graph.contended and not graph.joins)
    finally:
        graph.__init__()
