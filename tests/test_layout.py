"""Imports point down only, and `import ftsafe` is inert."""

import ast

import pytest

import ftsafe
from support import CHECKOUT, run_program, run_python

PACKAGES = "_process _patching _sync _overrides _torch _devices _models shims pool checkpoint diagnose stress cli"
RANK = {package: rank for rank, package in enumerate(PACKAGES.split())}
ML_LIBRARIES = {"torch", "accelerate", "transformers", "peft", "diffusers", "triton", "numpy", "tokenizers"}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", RANK)
def test_imports_point_down(package):
    files = list((CHECKOUT / ("stress" if package == "stress" else f"ftsafe/{package}")).rglob("*.py"))
    assert files
    for file in files:
        for name in imports_of(file):
            library, _, rest = name.partition(".")
            target = rest.partition(".")[0]
            if RANK[package] < RANK["_torch"]:
                assert library not in ML_LIBRARIES, f"{file} imports {name}"
            assert library != "ftsafe" or RANK.get(target, 0) <= RANK[package], f"{file} imports {name}"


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
