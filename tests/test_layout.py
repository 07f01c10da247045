"""Imports point down only, and `import ftsafe` is inert."""

import ast
import graphlib

import pytest

import ftsafe
from support import CHECKOUT, run_program, run_python

PACKAGES = "_process _patching _sync _overrides _torch _devices _code _settings _models shims"
PACKAGES += " pool checkpoint diagnose stress cli"
TOP_LEVEL = {"_errors": "_process", "_libraries": "_process", "_sizes": "_process", "_control": "diagnose"}
"""The package that each file beside them ranks with. Those that are not named are ways in, and rank highest."""
RANK = {package: rank for rank, package in enumerate(PACKAGES.split())}
NO_HANDLERS_TO_SWALLOW = (
    *("ftsafe.stress", "ftsafe.cli"),  # programs of ftsafe's own
    *("ftsafe.pool.worker", "ftsafe.pool.janitor"),  # never on the main thread
    *("ftsafe._overrides.decorators", "ftsafe.checkpoint.ranks"),  # they hand on whatever they catch
)
ML_LIBRARIES = {"torch", "accelerate", "transformers", "peft", "diffusers", "triton", "numpy", "tokenizers"}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules():
    """Return each file by the name that it is imported under."""
    files = [
        (file, file.relative_to(CHECKOUT)) for top in ("ftsafe", "stress") for file in (CHECKOUT / top).rglob("*.py")
    ]
    names = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): file for file, path in files}
    return {name if name.startswith("ftsafe") else f"ftsafe.{name}": file for name, file in names.items()}


def imported_by(file, known):
    return {name if name in known else name.rpartition(".")[0] for name in imports_of(file)} & known.keys()


def rank_of(name):
    top = name.partition(".")[2].partition(".")[0]
    return RANK.get(TOP_LEVEL.get(top, top), len(RANK))


def test_imports_point_down():
    known = modules()
    assert {name.split(".")[1] for name in known if name.count(".") > 1} == set(RANK)
    for name, file in known.items():
        if rank_of(name) < RANK["_torch"]:
            assert ML_LIBRARIES.isdisjoint(each.partition(".")[0] for each in imports_of(file)), name
        # The public names are for what lies above the shims, since each loads whatever it needs.
        allowed = {"ftsafe"} if rank_of(name) > RANK["shims"] else set()
        assert [each for each in imported_by(file, known) - allowed if rank_of(each) > rank_of(name)] == [], name


def test_no_imports_form_a_circle_not_even_those_for_types():
    known = {name: file for name, file in modules().items() if not name.startswith("ftsafe.stress")}
    graph = {name: imported_by(file, known) - {name} for name, file in known.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(known)


def test_no_handler_swallows_what_a_signal_handler_raises():
    """They raise TimeoutError and RuntimeError most of all. In a `with`, use `_process.interrupts.suppress`."""
    common = {
        "BaseException",
        "Exception",
        "OSError",
        "TimeoutError",
        "RuntimeError",
        "ValueError",
        "KeyboardInterrupt",
    }
    found = []
    for name, file in modules().items():
        if not name.startswith(NO_HANDLERS_TO_SWALLOW):
            found += [name for each in imports_of(file) if each == "contextlib.suppress"]
            for handler in (
                node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ExceptHandler)
            ):
                kinds = {node.id for node in ast.walk(handler.type) if isinstance(node, ast.Name)}
                last, source = handler.body[-1], ast.unparse(handler)
                passes_on = (isinstance(last, ast.Raise) and last.exc is None) or "_interruption(" in source
                found += [f"{name}:{handler.lineno}"] * (bool(kinds & common) and not passes_on)
    assert found == []


def test_importing_ftsafe_changes_nothing_and_auto_loads_no_library():
    run_program(f"""
        import sys
        finders, modules = list(sys.meta_path), set(sys.modules)
        import ftsafe
        assert sys.meta_path == finders and set(sys.modules) - modules == {{"ftsafe"}}
        import ftsafe.auto
        assert not set(sys.modules) - modules & {ML_LIBRARIES | {"inspect", "logging", "typing", "threading"}}
    """)


def test_auto_alone_loads_neither_the_lock_manager_nor_the_slow_standard_modules():
    program = f"import site, sys; sys.path.append({str(CHECKOUT)!r}); import ftsafe.auto; print(*sys.modules)"
    loaded = set(run_python("-S", "-c", program).stdout.split())
    assert "ftsafe.auto" in loaded and not loaded & {"ftsafe._sync", "collections", "functools", "contextlib"}


def test_every_public_name_loads():
    assert all(callable(getattr(ftsafe, name)) for name in ftsafe.__all__)
    with pytest.raises(AttributeError, match="no attribute 'instal'"):
        _ = ftsafe.instal
