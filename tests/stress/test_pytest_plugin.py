"""The plugin, through its entry point, in a real pytest run."""

import re
import textwrap

from support import run_python

LEAKY = """
    import os, sys, pytest

    @pytest.fixture(scope="module")
    def for_the_module():
        os.environ["FOR_THE_MODULE"] = "1"
        yield
        del os.environ["FOR_THE_MODULE"]

    def test_leaks_a_variable():
        os.environ["LEAKED"] = "secret"

    def test_starts_clean():
        assert "LEAKED" not in os.environ

    def test_tidies_up(monkeypatch):
        monkeypatch.setenv("TIDY", "1")

    def test_imports_a_module_that_sets_a_variable():
        import sets_a_variable

    @pytest.mark.ftsafe_allow_changes
    def test_is_allowed():
        os.environ["ALLOWED"] = "1"

    def test_uses_a_wider_fixture(for_the_module):
        pass
"""


def run_pytest(folder, source, *arguments):
    (folder / "test_user.py").write_text(textwrap.dedent(source))
    (folder / "sets_a_variable.py").write_text("import os\nos.environ['AT_IMPORT'] = '1'\n")
    done = run_python("-m", "pytest", "-p", "no:hypothesispytest", "-W", "error", *arguments, cwd=folder)
    return done.stdout + done.stderr, dict(
        re.findall(r"^(test_\w+) left process-wide state changed: (.*)", done.stdout, re.M)
    )


def test_it_is_inert_unless_asked_for(tmp_path):
    source = """
        import os, sys
        def test_nothing_is_loaded():
            os.environ["LEAKED"] = "1"
            loaded = {name for name in sys.modules if name.startswith(("ftsafe", "torch"))}
            assert loaded == {"ftsafe", "ftsafe.stress", "ftsafe.stress.pytest_plugin"}
    """
    assert "= 1 passed in" in run_pytest(tmp_path, source)[0]


def test_only_the_test_that_leaks_fails(tmp_path):
    output, leaks = run_pytest(tmp_path, LEAKY, "--ftsafe-check")
    assert leaks == {"test_leaks_a_variable": "os.environ['LEAKED'] was set"}
    assert "6 passed, 1 error" in output
    assert "secret" not in output


def test_it_works_beside_pytest_run_parallel(tmp_path):
    output, leaks = run_pytest(tmp_path, LEAKY, "--ftsafe", "--parallel-threads=3", "-v")
    assert list(leaks) == ["test_leaks_a_variable"]
    assert "test_starts_clean PARALLEL PASSED" in output


def test_the_shims_are_on_and_torchs_state_is_watched(tmp_path):
    source = """
        import ftsafe

        def test_first_import_then_dtype():
            import torch
            torch.set_default_dtype(torch.float64)

        def test_flag():
            import torch
            torch.backends.cudnn.benchmark = True

        def test_attributes():
            import torch
            torch.nn.Module.register_parameter = torch.nn.init.normal_ = lambda *args: None

        def test_all_is_back_and_shimmed_blocks_leave_nothing():
            import accelerate, torch
            with accelerate.init_empty_weights():
                assert torch.nn.Linear(1, 1).weight.is_meta
            assert torch.nn.Linear(1, 1).weight.dtype == torch.float32 and not torch.backends.cudnn.benchmark
            assert ftsafe.status()["accelerate.empty_weights"].state == "active"
    """
    output, leaks = run_pytest(tmp_path, source, "--ftsafe", "-W", "ignore")
    assert "4 passed, 3 errors" in output, output
    assert "get_default_dtype() was torch.float32 and is now torch.float64" in leaks["test_first_import_then_dtype"]
    assert "torch.backends.cudnn.benchmark" in leaks["test_flag"]
    assert "torch.nn.init.normal_ is now" in leaks["test_attributes"]
    assert "torch.nn.Module.register_parameter is now" in leaks["test_attributes"]
