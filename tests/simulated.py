"""What the tests on the simulated device share. Importing this sets the device up, for good."""

import threading
from contextlib import contextmanager

import torch

from ftsafe._sync import waits
from ftsafe.stress import simulated_device
from support import LIMIT, wait_until

DEVICE = simulated_device.set_up(devices=2)
sim = torch.sim


def ones(device=DEVICE):
    return torch.ones(4, device=device)


@contextmanager
def stalled(stream):
    """Keep a kernel running on `stream` until the block ends."""
    go = threading.Event()
    with sim.stream(stream):
        sim.enqueue(lambda: go.wait(LIMIT))
    try:
        yield
    finally:
        go.set()
        stream.synchronize()


def wait_until_queued(future):
    """Return once the future's thread waits for a lock."""
    wait_until(lambda: future.done() or any(wait.claim for wait in waits.graph.waits.copy().values()))
    assert not future.done(), future.result()
