"""Every private name of torch that ftsafe touches is in ftsafe/_torch, and is still there on this stack."""

import ast
import re
from contextlib import suppress
from importlib import import_module

import pytest

from ftsafe._torch import names
from ftsafe.shims import SHIMS
from support import CHECKOUT

PACKAGE = CHECKOUT / "ftsafe" / "_torch"
PRIVATE = re.compile(r"torch(\.\w+)*\._[A-Za-z][\w.]*")
TARGETS = {module for shim in SHIMS for module in shim.modules if PRIVATE.fullmatch(module)}
TARGETS |= {"torch._dynamo", "torch._dynamo.variables.functions"}
"""Modules that are named by code that loads before torch does: the shims' records, redirects and doctor's probes."""


def spelled_in(file, strings=True):
    """Yield each dotted name, imported name and string in a file's code."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif strings and isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            yield node.value


def exists(path):
    parts = path.split(".")
    for length in range(2, len(parts) + 1):
        with suppress(ImportError):
            import_module(".".join(parts[:length]))
    with suppress(AttributeError):
        names.find(path)
        return True
    return False


@pytest.mark.every_stack
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_they_are_all_still_there():
    spelled = {
        name for file in PACKAGE.glob("*.py") for name in spelled_in(file, strings=False) if PRIVATE.fullmatch(name)
    }
    paths = {path for path in {*spelled, *names.PATHS, *TARGETS} if names.PATHS.get(path, True)}
    assert len(paths) > 60 and not exists("torch._C._renamed")
    assert [path for path in sorted(paths) if not exists(path)] == []


def test_no_other_package_spells_one():
    known = {path.rpartition(".")[2] for path in names.PATHS} - {"_cache"}  # transformers has one too
    strays = [
        f"{file.relative_to(CHECKOUT)}: {name}"
        for file in (CHECKOUT / "ftsafe").rglob("*.py")
        if PACKAGE not in file.parents
        for name in spelled_in(file)
        if name not in TARGETS
        and (
            PRIVATE.fullmatch(name)
            or (name.rpartition(".")[2] in known and name[0] == "_")
            or _is_attribute(name, known)
        )
    ]
    assert not strays, "\n".join(strays)


def _is_attribute(name, known):
    owner, _, attribute = name.rpartition(".")
    return attribute in known and attribute.startswith("_") and owner != "self" and not owner.startswith("ftsafe")
