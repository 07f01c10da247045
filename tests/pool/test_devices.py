"""Accelerators, played by a proxy for `torch.xpu` whose work finishes when the test says so."""

import logging
import threading
from concurrent.futures import BrokenExecutor

import pytest
import torch

import ftsafe
from ftsafe._devices import copy_gate
from support import LIMIT, spawn, wait_until

pytestmark = pytest.mark.every_stack


class Backend:
    def __init__(self):
        self.thread = threading.local()
        self.is_idle = threading.Event()
        self.is_idle.set()
        self.error = None
        self.passes = 0
        self.synchronizing = 0

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def set_device(self, index):
        self.thread.index = index

    def synchronize(self, index=None):
        self.synchronizing += 1
        assert self.is_idle.wait(LIMIT)
        if self.error:
            raise self.error

    def empty_cache(self):
        self.passes += 1


@pytest.fixture
def backend(monkeypatch):
    backend = Backend()
    monkeypatch.setattr(torch, "xpu", backend)
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    monkeypatch.setattr(copy_gate, "gate_copies", lambda _: None)  # its kernel could never be removed
    return backend


def test_a_type_means_each_device_and_one_device_overrides_it(backend):
    with ftsafe.DevicePool({"XPU:0": 2, "xpu": 1, "cpu": 3}) as pool:
        assert {name: stats.workers for name, stats in pool.stats().items()} == {"xpu:0": 2, "xpu:1": 1, "cpu": 3}
    with ftsafe.DevicePool() as pool:
        assert {"xpu:0", "xpu:1", "cpu"} <= pool.stats().keys()


def test_workers_stay_pinned_even_if_a_task_switches_device(backend):
    with ftsafe.DevicePool({"xpu": 1}) as pool:
        second = pool.on("xpu:1")
        second.submit(backend.set_device, 0)
        assert second.submit(lambda: (backend.thread.index, pool.current_device())).result() == (
            1,
            torch.device("xpu:1"),
        )


@pytest.mark.parametrize("nbytes", [0, 60])
def test_a_task_goes_to_the_device_that_is_free(backend, hold, nbytes):
    with ftsafe.DevicePool({"xpu": 1, "cpu": 1}, max_bytes={"xpu": 100}) as pool:
        hold(pool.on("xpu:0", nbytes=60))
        assert pool.on("xpu", nbytes=nbytes).submit(pool.current_device).result(LIMIT) == torch.device("xpu:1")
        hold(pool.on("xpu:1"))
        assert pool.submit(pool.current_device).result(LIMIT) == torch.device("cpu")
        pool.wait("cpu", LIMIT)
        with pytest.raises(TimeoutError):
            pool.wait("xpu", 0)
        assert [stats.submitted for stats in pool.stats().values()] == [1, 2, 1]
        hold.release.set()


def test_the_future_and_the_bytes_wait_for_the_device(backend):
    with ftsafe.DevicePool({"xpu:0": 2}, max_bytes=100) as pool:
        backend.is_idle.clear()
        copy = pool.on(nbytes=100).submit(int)
        wait_until(lambda: backend.synchronizing)
        next_copy = spawn(pool.on(nbytes=1).submit, int)
        wait_until(lambda: pool.stats()["xpu:0"].submitted == 2)
        assert not copy.done() and not next_copy.done() and pool.stats()["xpu:0"].bytes_in_flight == 100
        backend.is_idle.set()
        assert next_copy.result(LIMIT).result(LIMIT) == 0


def test_a_task_waits_for_a_device_event(backend):
    with ftsafe.DevicePool({"cpu": 1}) as pool:
        assert pool.on(after=backend).submit(lambda: backend.synchronizing).result(LIMIT) == 1


def run(pool, count):
    for _ in range(count):
        pool.on("xpu").submit(int)
        pool.wait()


def test_the_janitor_passes_every_n_tasks_and_not_while_paused(backend):
    with ftsafe.DevicePool({"xpu": 1, "cpu": 1}, empty_cache_every=3) as pool:
        run(pool, 7)
        assert backend.passes == 2
        with pool.janitor_paused():
            with pool.janitor_paused():
                run(pool, 9)
            assert backend.passes == 2
        assert backend.passes == 3
        assert [stats.cache_passes for stats in pool.stats().values()] == [3, 3, 0]


def test_a_skipped_pass_is_tried_again_after_the_next_task(backend, monkeypatch):
    answers = [False, True]
    monkeypatch.setattr(copy_gate, "try_empty_cache", lambda _: answers.pop(0))
    with ftsafe.DevicePool({"xpu:0": 1}, empty_cache_every=3) as pool:
        run(pool, 5)
        assert answers == [] and pool.stats()["xpu:0"].cache_passes == 1


@pytest.mark.parametrize("source", ["task", "synchronize", "janitor"])
def test_a_sticky_error_fails_what_waits_with_the_first_cause_logged_once(backend, caplog, source):
    cause, go = RuntimeError("CUDA error: device-side assert triggered"), threading.Event()

    def fail():
        raise cause

    def first():
        backend.error = cause if source == "synchronize" else None
        return fail() if source == "task" else None

    if source == "janitor":
        backend.empty_cache = fail
    with ftsafe.DevicePool({"xpu:0": 1}, empty_cache_every=1) as pool:
        culprit = pool.on(after=go).submit(first)
        waiting = [pool.on(nbytes=nbytes).submit(int) for nbytes in (0, 1, 2)]
        go.set()
        pool.wait(timeout=LIMIT)
        assert culprit.exception() is (None if source == "janitor" else cause)
        assert all(isinstance(task.exception(), BrokenExecutor) for task in waiting)
        assert all(task.exception().__cause__ is cause for task in waiting)
        with pytest.raises(BrokenExecutor, match=r"xpu:0 failed for good.*device-side assert"):
            pool.submit(int)
        assert pool.stats()["xpu:0"].bytes_in_flight == backend.passes == 0
    assert [record.levelno for record in caplog.records] == [logging.ERROR]


def test_an_ordinary_error_on_a_device_is_the_tasks_alone(backend):
    with ftsafe.DevicePool({"xpu:0": 1}) as pool:
        assert isinstance(pool.submit(lambda: torch.ones(2) @ torch.ones(3)).exception(), RuntimeError)
        assert pool.submit(int).result() == 0
