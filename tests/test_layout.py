"""Imports point down only, and `import ftsafe` is inert."""

import ast

import pytest

import ftsafe
from support import CHECKOUT, run_program

RANK = {"core": 0, "scopes": 1, "shims": 2, "pool": 3, "checkpoint": 4, "diagnose": 5, "cli": 6, "stress": 7}
# A command loads the stress suite when it runs, and the pool explains an out-of-memory error when there is one.
LAZY_EXCEPTIONS = {("cli", "stress"), ("pool", "diagnose")}
ML_LIBRARIES = {"torch", "accelerate", "transformers", "peft", "diffusers", "triton", "numpy", "tokenizers"}


def imports_of(file):
    """Yield each imported module, and whether the import waits inside a function."""
    tree = ast.parse(file.read_text())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    lazy = {inner for function in functions for inner in ast.walk(function)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node in lazy) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{alias.name}", node in lazy) for alias in node.names)


@pytest.mark.parametrize("layer", [layer for layer in RANK if layer != "stress"])
def test_imports_point_down(layer):
    files = list((CHECKOUT / "ftsafe" / layer).rglob("*.py"))
    assert files
    for file in files:
        for name, is_lazy in imports_of(file):
            library, _, rest = name.partition(".")
            target = rest.partition(".")[0]
            if layer == "core":
                assert library not in ML_LIBRARIES, f"{file} imports {name}"
            if library == "ftsafe" and RANK.get(target, 0) > RANK[layer]:
                assert is_lazy and (layer, target) in LAZY_EXCEPTIONS, f"{file} imports {name}"


def test_importing_ftsafe_changes_nothing_and_auto_loads_no_library():
    run_program(f"""
        import sys
        finders, modules = list(sys.meta_path), set(sys.modules)
        import ftsafe
        assert sys.meta_path == finders and set(sys.modules) - modules == {{"ftsafe"}}
        import ftsafe.auto
        assert not set(sys.modules) - modules & {ML_LIBRARIES | {"inspect", "logging", "typing", "threading"}}
    """)


def test_every_public_name_loads():
    assert all(callable(getattr(ftsafe, name)) for name in ftsafe.__all__)
    with pytest.raises(AttributeError, match="no attribute 'instal'"):
        _ = ftsafe.instal
