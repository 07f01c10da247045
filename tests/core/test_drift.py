"""A later release renames, moves or reshapes what a shim mends."""

import shutil
import sys
import warnings
from contextlib import ExitStack
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path

import pytest

import ftsafe
from ftsafe._patching.registry import Registry
from ftsafe._patching.shim import Shim
from support import run_program

pytestmark = pytest.mark.every_stack


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Import a release of a made-up library under a shim for `drifting.part.answer`. Return the state and warnings."""

    def load(version, part, *, releases=None, is_late=False):
        (tmp_path / "drifting").mkdir()
        (tmp_path / "drifting/__init__.py").write_text(
            f"__version__ = {version!r}\n" + "import drifting.part" * bool(part)
        )
        if part:
            (tmp_path / "drifting/part.py").write_text(part)
        invalidate_caches()
        shim = Shim("drifting.answer", ("drifting.part",), "Answers get mixed up.", releases=releases)
        registry = Registry(
            [shim], lambda _: lambda module, patch: patch.redirect(module, "answer", lambda stock: stock)
        )
        cleanup.callback(registry.uninstall)
        with warnings.catch_warnings(record=True, action="always") as said:
            assert not is_late or import_module("drifting")
            for _ in range(2):
                registry.install(frozenset({shim.name}))
                import_module("drifting")
        return registry.status()[shim.name][1:3], [str(warning.message) for warning in said]

    monkeypatch.syspath_prepend(tmp_path)
    with ExitStack() as cleanup:
        yield load
    for name in ("drifting", "drifting.part"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("part", ["def renamed(): pass", "answer = 42", None], ids=["renamed", "reshaped", "moved"])
def test_it_reads_unknown_and_warns_once_of_the_hazard(release, part, is_late):
    (state, _), [warning] = release("2.0", part, releases={"drifting.part": "1.5-"}, is_late=is_late)
    assert state == "unknown" and "drifting.answer" in warning and "Answers get mixed up." in warning


@pytest.mark.parametrize("part", ["def other(): pass", None])
@pytest.mark.parametrize(
    ("version", "reason"), [("1.4.9", "came with drifting 1.5"), ("1.10.0.dev0", "went with drifting 1.10")]
)
def test_a_release_that_is_known_to_lack_the_hazard_is_quiet(release, part, version, reason):
    assert release(version, part, releases={"drifting.part": "1.5-1.10"}) == (
        ("not needed", f"the hazard {reason}"),
        [],
    )


def test_a_target_that_is_there_is_mended_whatever_the_release(release):
    assert release("1.0", "def answer(): pass", releases={"drifting.part": "1.5-"}) == (("active", ""), [])


def test_every_shim_knows_the_installed_releases():
    run_program("""
        import ftsafe.auto
        from ftsafe.diagnose.shim_status import status_after_imports
        unsure = [shim for shim in status_after_imports().values() if shim.state not in ("active", "not needed")]
        assert not unsure, unsure
    """)


def test_new_arguments_are_passed_on_or_said_to_be_unknown_and_no_filter_breaks_the_import(tmp_path):
    copy = Path(shutil.copytree(Path(find_spec("accelerate").origin).parent, tmp_path / "accelerate"))
    for file, old, new in [
        ("offload.py", "def save_offload_index(index, offload_folder):", "\n    print(note)"),
        ("environment.py", "def clear_environment():", ""),
    ]:
        source = (copy / "utils" / file).read_text()
        assert old in source
        added = old.replace("):", ", note=None):").replace("(, ", "(") + new
        (copy / "utils" / file).write_text(source.replace(old, added))
    program = f"""
        import contextlib, io, warnings, ftsafe.auto
        warnings.simplefilter("error", ftsafe.FtsafeWarning)
        with contextlib.redirect_stderr(io.StringIO()) as said:
            from accelerate.utils import clear_environment, save_offload_index
        assert "accelerate.environment cannot apply" in said.getvalue()
        with clear_environment(note=1):
            save_offload_index({{"key": 1}}, {str(tmp_path)!r}, note="passed on")
        print(*(ftsafe.status()[f"accelerate.{{name}}"].state for name in ("offload_index", "environment")))
    """
    assert run_program(program, env={"PYTHONPATH": str(tmp_path)}) == "passed on\nactive unknown"
    assert ftsafe.status()["accelerate.environment"].state == "off"
