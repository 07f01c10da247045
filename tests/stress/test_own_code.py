"""The explorer turned on ftsafe itself. Each part passes as it is, and fails with a bug planted in it."""

import importlib
import sys
from contextlib import nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace

import pytest

import ftsafe
from ftsafe._overrides.overrides import Overrides
from ftsafe._patching import registry
from ftsafe._patching.shim import Shim
from ftsafe._sync import request
from ftsafe.stress import explore


def assert_clears(exploration):
    assert exploration.failure is None, str(exploration)


def scope_users():
    def stock():
        return "stock"

    def setup():
        library = ModuleType("library")
        library.answer = stock
        return library

    def owner(library):
        mine = object()
        with Overrides() as scope:
            scope.override(library, "answer", lambda: mine)
            assert library.answer() is mine, "the owner lost its override"
        assert library.answer() == "stock", "a thread outside any block saw an override"

    return partial(explore, owner, owner, setup=setup, check=lambda library: library.answer is stock)


def test_scopes_keep_overrides_apart_and_leave_nothing_behind():
    assert_clears(scope_users()(schedules=150))


def test_scopes_that_share_one_stack_are_caught(monkeypatch):
    shared = [()]
    monkeypatch.setattr(request, "blocks", SimpleNamespace(get=lambda: shared[-1], set=shared.append))
    assert isinstance(scope_users()(schedules=2000).failure.error, AssertionError)


@pytest.fixture
def install_during_import(tmp_path, monkeypatch):
    (tmp_path / "explored_library.py").write_text("answer = 'stock'\nsecond_line = third_line = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    shims = [Shim("explored_library.answer", ("explored_library",), "")]
    made = []

    def clean_up():
        while made:
            made.pop().uninstall()
        sys.modules.pop("explored_library", None)

    def setup():
        clean_up()
        made.append(registry.Registry(shims, lambda _: lambda module, patch: patch.set(module, "answer", "shimmed")))
        return made[0]

    def importer():
        importlib.import_module("explored_library")

    def installer(shim_registry):
        shim_registry.install(frozenset({shims[0].name}))
        assert importlib.import_module("explored_library").answer == "shimmed", "the shim missed the import"

    yield partial(explore, importer, installer, setup=setup)
    clean_up()


@pytest.mark.every_stack
def test_an_install_never_misses_an_import_in_another_thread(install_during_import):
    assert_clears(install_during_import(schedules=100))


def test_an_install_that_does_not_wait_for_the_import_is_caught(install_during_import, monkeypatch):
    monkeypatch.setattr(registry, "import_lock", lambda name: nullcontext())
    assert "the shim missed the import" in install_during_import(schedules=2000).failure.headline


@pytest.fixture
def pool_users():
    pools = []

    def setup():
        while pools:
            pools.pop().shutdown(wait=False, cancel_futures=True)
        pools.append(ftsafe.DevicePool({"cpu": 2}, max_bytes=10))
        return SimpleNamespace(pool=pools[0], running=[], ran=[])

    def task(state):
        state.running.append(6)
        assert sum(state.running) <= 10, "the byte budget was exceeded"
        state.ran.append(state.running.pop())

    def submitter(state):
        state.pool.on("cpu", nbytes=6).submit(task, state).result()

    def canceller(state):
        future = state.pool.on("cpu", nbytes=6).submit(task, state)
        if future.cancel():
            state.ran.append("cancelled")
        else:
            future.result()

    def check(state):
        state.pool.shutdown()
        assert len(state.ran) == 2, "a task was lost, or ran although it was cancelled"
        assert state.pool.stats()["cpu"].bytes_in_flight == 0

    yield partial(explore, submitter, canceller, setup=setup, check=check)
    pools.pop().shutdown(wait=False, cancel_futures=True)


def test_the_pool_keeps_its_budget_and_runs_or_cancels_each_task_once(pool_users):
    assert_clears(pool_users(schedules=60))


def test_a_pool_that_cancels_without_its_mutex_is_caught(pool_users, monkeypatch):
    from ftsafe.pool.scheduler import Scheduler
    from ftsafe.pool.task import WITHDRAWN

    withdraw = Scheduler.withdraw

    def check_then_act(scheduler, task):
        if not (task.running() or task.done()):
            withdraw(scheduler, task)
            task.stage = WITHDRAWN

    monkeypatch.setattr(Scheduler, "withdraw", check_then_act)
    assert pool_users(schedules=2000).failure
