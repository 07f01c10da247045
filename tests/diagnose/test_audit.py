"""`ftsafe audit`. In the samples, a comment marks each line that must be reported; no other may be."""

import json
import re
import textwrap

import pytest

from ftsafe.cli import main
from ftsafe.diagnose.audit import ledger
from ftsafe.diagnose.audit.scan import audit
from ftsafe.shims import SHIMS
from support import run_python

HAZARDS = """
    import os, os as system, sys, torch
    from os import environ
    from unittest import mock

    os.environ["AT_IMPORT"] = "1"  # environment-write
    raise SystemExit("the audit must not run this")

    def flag():
        global FLAG
        FLAG = True  # global-swap
        try:
            work()
        finally:
            FLAG = False

    def attribute():
        old = torch.nn.Module.register_parameter
        torch.nn.Module.register_parameter = mine  # global-swap
        work()
        torch.nn.Module.register_parameter = old

    def computed(name):
        module = sys.modules[name]
        setattr(module, name, mine)  # global-swap
        yield
        setattr(module, name, theirs)

    async def setter():
        before = torch.get_num_threads()
        torch.set_num_threads(1)  # global-swap
        torch.set_num_threads(before)

    def patched():
        with mock.patch.object(torch, "empty"):  # global-swap
            work()

    class Block:
        def __enter__(self):
            self.old, SETTINGS["mode"] = SETTINGS["mode"], 1  # global-swap
        def __exit__(self, *exc_info):
            SETTINGS["mode"] = self.old

    def item():
        del environ["A"]  # environment-write
    def method():
        return str(system.environ.pop("A", None))  # environment-write
    def alias():
        variables = os.environ
        variables["A"] = "1"  # environment-write
    def lowest():
        os.putenv("A", "1")  # environment-write

    class Model:
        def forward(self, x):
            self.mask = x > 0  # per-call-state
            return self._grow(x)
        def _grow(self, x):
            self.register_buffer("table", x)  # per-call-state
        def sample(self, heat):
            saved = self.config.heat
            self.config.heat = heat  # per-call-state
            work()
            self.config.heat = saved

    def decorator(function):
        def wrapper(self, x):
            self.calls += 1  # per-call-state
"""

HARMLESS = """
    import os, threading
    state = threading.local()

    def per_thread():
        state.on = True
        try:
            yield
        finally:
            state.on = False

    class PerThread(threading.local):
        def __call__(self, value):
            self.value = value

    def local():
        FLAG = True
        try:
            copy = os.environ.copy()
            copy["A"] = os.environ.get("A", os.environ["B"])
        finally:
            FLAG = False

    def set_for_good(value):
        global SETTING
        SETTING = value

    class Model:
        def __init__(self):
            self.size = 1
        def set_size(self, size):
            self.size = size
        def forward(self, x):
            result = Result()
            result.value = x
            with self._lock:
                self.calls += 1
"""


@pytest.mark.parametrize("source", [HAZARDS, HARMLESS], ids=["hazards", "harmless"])
def test_exactly_the_marked_lines_are_found(source, tmp_path):
    (tmp_path / "sample.py").write_text(source := textwrap.dedent(source))
    marks = [(number, re.search(r"# ([a-z-]+)$", line)) for number, line in enumerate(source.splitlines(), 1)]
    found = [(finding.line, finding.kind) for finding in audit(str(tmp_path)).findings]
    assert found == [(number, mark[1]) for number, mark in marks if mark]


def test_a_package_is_found_without_being_imported(tmp_path, monkeypatch, capsys):
    (inner := tmp_path / "my_library" / "inner").mkdir(parents=True)
    (inner.parent / "__init__.py").write_text("raise SystemExit")
    (inner / "__init__.py").write_bytes("# coding: latin-1\nimport os\nos.environ['é'] = ''".encode("latin-1"))
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["audit", "My-Library.inner", "--json"]) == 0
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["file"], finding["line"], finding["shim"]) == (str(inner / "__init__.py"), 3, None)
    assert main(["audit", "my_library", "--check"]) == 1


@pytest.mark.parametrize("source", [b"def f(", b"\xff\xfe", b"a\0b", b"(" * 500, b"1" + b"+1" * 200_000], ids=range(5))
def test_a_file_that_does_not_parse_is_named_and_the_rest_is_read(source, tmp_path, capsys):
    (tmp_path / "broken.py").write_bytes(source)
    (tmp_path / "sound.py").write_text("import os\nos.environ.clear()")
    assert main(["audit", str(tmp_path / "broken.py")]) == 2
    assert "broken.py does not parse" in capsys.readouterr().err
    assert main(["audit", str(tmp_path)]) == 0
    output, errors = capsys.readouterr()
    assert "sound.py:2: environment-write" in output
    assert "broken.py does not parse" in errors


@pytest.mark.parametrize(
    ("target", "message"),
    [("no_such_package", "neither a path nor"), ("", "neither a path nor"), ("sys", "no Python source")],
)
def test_a_target_without_source_gets_one_line(target, message, capsys):
    assert main(["audit", target]) == 2
    assert message in capsys.readouterr().err


def test_the_ledger_names_only_real_shims():
    files = list(ledger.KNOWN.glob("*.toml"))
    named = {found.shim for file in files for found in ledger.places_in(file.stem)[0].values()}
    assert files
    assert named - {None} <= {shim.name for shim in SHIMS}


def test_a_recorded_pattern_does_not_excuse_a_new_kind_of_write():
    place = "transformers/models/new/modeling_new.py", "NewModel.forward"
    assert ledger.explanation_of(*place, ("self.config.problem_type",)).shim == "transformers.shared_model"
    assert ledger.explanation_of(*place, ("self.config.problem_type", "self.mask")).reason is None


@pytest.mark.slow
@pytest.mark.every_stack
def test_every_finding_in_the_pinned_accelerate_and_transformers_is_explained():
    done = run_python("-m", "ftsafe", "audit", "accelerate", "transformers", "--check")
    assert done.returncode == 0, f"Shim these, or record why not in {ledger.KNOWN}:\n{done.stdout}{done.stderr}"
