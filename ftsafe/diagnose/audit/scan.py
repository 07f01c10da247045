"""From a package name or a path to its findings."""

import ast
import gc
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

from ftsafe._process.interrupts import pass_on_interruption
from ftsafe.diagnose.accepting import is_accepted_in_source
from ftsafe.diagnose.audit.ledger import Explanation, explanation_of, has_records
from ftsafe.diagnose.audit.patterns import Kind, Match, matches_in

_FILES_PER_PROCESS = 150
_NOT_SOURCE = {"__pycache__", "node_modules"}


@dataclass(frozen=True)
class Finding:
    file: str
    line: int
    kind: Kind
    function: str
    targets: tuple[str, ...]
    shim: str | None
    reason: str | None


@dataclass
class Audit:
    files: int = 0
    findings: list[Finding] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    """Why, by file."""

    @property
    def unexplained(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.reason is None]


def audit(*targets: str) -> Audit:
    """Raises LookupError for a target that is neither a path nor an installed package with Python source."""
    result, names = Audit(), {}
    for target in targets:
        sources = {path: _import_path(path) for root in locate(target) for path in _sources(root, result)}
        if not sources:
            raise LookupError(f"there is no Python source in {target}")
        names.update(sources)
    for (path, name), found in zip(names.items(), _read_all(list(names)), strict=True):
        if isinstance(found, str):
            result.unreadable[str(path)] = found
        else:
            result.files += 1
            for match in found:
                result.findings.append(Finding(str(path), *match, *_explanation(path, name, match)))
    return result


def _explanation(path: Path, name: str, match: Match) -> Explanation:
    known = explanation_of(name, match.function, match.targets)
    if known.reason is None and is_accepted_in_source(path.read_bytes().splitlines()[match.line - 1].decode("latin-1")):
        return Explanation(reason="accepted by a comment")
    return known


def locate(target: str) -> list[Path]:
    """Find a package without importing it or its parents."""
    if os.path.exists(path := os.path.expanduser(target)):
        return [Path(path)]
    for spelling in (target.strip(), target.strip().lower().replace("-", "_")):
        library, *parts = spelling.split(".")
        try:
            spec = find_spec(library) if library.isidentifier() else None
        except (ImportError, ValueError) as error:
            pass_on_interruption(error)
            spec = None
        folders = list(spec.submodule_search_locations or ()) if spec else []
        for part in parts:
            spec = PathFinder.find_spec(part, folders)
            folders = [inside for folder in folders if os.path.isdir(inside := os.path.join(folder, part))]
        if spec is not None:
            origin = getattr(spec.loader_state, "filename", None) or spec.origin or ""  # a frozen module has the first
            return [Path(found) for found in folders or [origin] if os.path.isdir(found) or found.endswith(".py")]
    raise LookupError(f"{target!r} is neither a path nor an installed package")


def _sources(root: Path, result: Audit) -> Iterator[Path]:
    if not root.is_dir():
        yield root
        return

    def note(error: OSError) -> None:
        result.unreadable[str(error.filename)] = f"cannot be read: {error.strerror}"

    for folder, inside, files in os.walk(root, onerror=note):
        inside[:] = sorted(name for name in inside if _may_hold_source(Path(folder, name)))
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(".py"))


def _may_hold_source(folder: Path) -> bool:
    return not (folder.name.startswith(".") or folder.name in _NOT_SOURCE or os.path.exists(folder / "pyvenv.cfg"))


def _import_path(path: Path) -> str:
    """Return the path from its top-level package on, which is how the ledger knows it."""
    path = Path(os.path.abspath(path))
    top = next((folder for folder in reversed(path.parents) if os.path.exists(folder / "__init__.py")), None)
    return path.relative_to(top.parent).as_posix() if top else path.name


def _read_all(paths: list[Path]) -> list[list[Match] | str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if (workers := min(cores, 8, len(paths) // _FILES_PER_PROCESS)) < 2:
        return list(map(_read, paths))
    # Trees have no cycles, and collections triggered by their nodes would double the time.
    pool = ProcessPoolExecutor(workers, get_context("spawn"), initializer=gc.disable)
    try:
        return list(pool.map(_read, paths, chunksize=16))
    finally:
        pool.shutdown(cancel_futures=True)


def _read(path: Path) -> list[Match] | str:
    try:
        if not path.is_file():
            return "cannot be read: not a regular file"
        source = path.read_bytes()
        with warnings.catch_warnings(action="ignore"):  # such as for an invalid escape in someone else's string
            tree = ast.parse(source, str(path))
        mentions_environment = any(word in source for word in (b"environ", b"putenv", b"unsetenv"))
        return matches_in(tree, mentions_environment, is_application=not has_records(_import_path(path)))
    except OSError as error:
        pass_on_interruption(error)
        return f"cannot be read: {error.strerror}"
    except SyntaxError as error:
        return f"does not parse: {error.msg}" + (f" (line {error.lineno})" if error.lineno else "")
    except ValueError as error:
        pass_on_interruption(error)
        return f"does not parse: {error}"
    except (RecursionError, MemoryError):
        return "does not parse: it is nested too deeply"
