"""Fails a test that leaves watched process-wide state changed, and puts that state back for the next test.

The comparison is made once the test's fixtures are torn down, so `monkeypatch` and the like do no harm, and
once around all of pytest-run-parallel's threads. What an import or a wider-scoped fixture changes is not the
test's doing, and becomes part of what is expected.
"""

import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from importlib import _bootstrap
from typing import Any

import pytest

from ftsafe._patching.patch import Function, Patch
from ftsafe.stress.watch import Snapshot


class LeakCheck:
    def __init__(self, config: pytest.Config) -> None:
        self._expected: Snapshot | None = None
        self._importing = threading.local()
        self._before_teardown: dict[object, Snapshot] = {}
        patch = Patch()
        patch.set(_bootstrap, "_find_and_load", self._excusing(vars(_bootstrap)["_find_and_load"]))
        config.add_cleanup(patch.undo)

    def pytest_report_header(self, config: pytest.Config) -> str:
        return f"ftsafe: shims {'on' if config.getoption('ftsafe') else 'left alone'}, checking process-wide state"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        self._expected = Snapshot()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            yield
        finally:
            expected, self._expected = self._expected, None
            changes = [change for change in expected.changes() if not _is_pytests(change.name)] if expected else []
            if item.get_closest_marker("ftsafe_allow_changes"):
                changes = []
            for change in changes:
                change.undo()
        if changes:
            described = "; ".join(change.description for change in changes)
            pytest.fail(f"{item.name} left process-wide state changed: {described}", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        try:
            with self._excused():
                return (yield)
        finally:
            # The last finalizer added is the first to run.
            fixturedef.addfinalizer(lambda: self._before_teardown.update({fixturedef: Snapshot()}))

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if (before := self._before_teardown.pop(fixturedef, None)) and self._expected:
            self._expected.accept_changes_since(before)

    @contextmanager
    def _excused(self) -> Iterator[None]:
        before = Snapshot()
        try:
            yield
        finally:
            if (expected := self._expected) is not None:
                expected.accept_changes_since(before)

    def _excusing(self, find_and_load: Function) -> Function:
        def import_excused(name: str, *args: Any, **kwargs: Any) -> Any:
            if self._expected is None or name in sys.modules or vars(self._importing):
                return find_and_load(name, *args, **kwargs)
            self._importing.name = name
            try:
                with self._excused():
                    return find_and_load(name, *args, **kwargs)
            finally:
                del self._importing.name

        return import_excused


def _is_pytests(name: str) -> bool:
    return name == "PYTEST_CURRENT_TEST"
