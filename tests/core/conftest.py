import importlib
import itertools
import sys
import textwrap

import pytest

_numbers = itertools.count()


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Write a module that can be imported, and return its name."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(source):
        names.append(name := f"made_up_{next(_numbers)}")
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return name

    yield write
    for name in names:
        sys.modules.pop(name, None)
