"""Finding scenarios, and reading what the runner must know about each without running it."""

import ast
import os
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from ftsafe.stress.explorer.tokens import Token, fingerprint

BUILT_IN = Path(__file__).resolve().parent.parent / "scenarios"
_PACKAGE = "ftsafe.stress.scenarios"


class BadScenario(ValueError):
    """A name or file that gives no scenario. The message is one line."""


@dataclass(frozen=True)
class Scenario:
    name: str
    """`library.hazard`, or a user's path as typed."""
    path: str
    hazard: str
    shims: tuple[str, ...]
    imports: tuple[tuple[str, str], ...]
    """Each top-level import, as (module, name taken from it or "")."""
    is_built_in: bool
    is_fresh: bool
    """`FRESH = True`: it wants an interpreter in which no library has been imported."""
    uses_device: bool
    needs_opt_in: bool
    """No shim mends it: the program has to use one of ftsafe's context managers or classes."""


def built_in_paths() -> dict[str, Path]:
    return {f"{path.parent.name}.{path.stem}": path for path in sorted(BUILT_IN.glob("*/[!_]*.py"))}


def select(wanted: Iterable[str]) -> list[Scenario]:
    """Return the scenarios for names of scenarios, libraries and files; for none, all that are built in."""
    known = built_in_paths()
    chosen: dict[Path, str] = {}
    for typed in wanted:
        path = Path(os.path.expanduser(typed))
        if typed.endswith(".py") or os.sep in typed or os.path.isfile(path):
            chosen.setdefault(path.resolve(), typed)
        else:
            words = typed.replace(",", " ").split() or [typed]
            chosen.update({known[name]: name for word in words for name in _matching(word, known)})
    names = {path: name for name, path in known.items()}
    return [read(path, names.get(path, typed), path in names) for path, typed in (chosen or names).items()]


def origin_of(token: Token) -> Scenario:
    for name, path in built_in_paths().items():
        if fingerprint(name) == token.origin:
            return read(path, name, is_built_in=True)
    raise BadScenario("the token is not from a built-in scenario: name the file that it came from as well")


def read(path: Path, name: str, is_built_in: bool) -> Scenario:
    try:
        tree = ast.parse(path.read_bytes(), name)
    except OSError as error:
        raise BadScenario(f"cannot read {name}: {error.strerror}") from None
    except (SyntaxError, ValueError, RecursionError) as error:
        raise BadScenario(f"{name} does not parse: {error}") from None
    declared = _constant(tree, "SHIMS", name, None)
    shims = [name] * is_built_in if declared is None else declared
    attributes = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    if not isinstance(shims, list | tuple) or not all(isinstance(shim, str) for shim in shims):
        raise BadScenario(f"{name}: SHIMS must be a list of names")
    return Scenario(
        name=name,
        path=str(path),
        hazard=(ast.get_docstring(tree) or "").partition("\n")[0],
        shims=tuple(shims),
        imports=tuple(_imports(tree)),
        is_built_in=is_built_in,
        is_fresh=bool(_constant(tree, "FRESH", name, False)),
        uses_device="trial.device" in attributes or any(_helper_uses_device(*each) for each in _imports(tree)),
        needs_opt_in=not shims and (declared is not None or "trial.opt_in" in attributes),
    )


def _helper_uses_device(module: str, name: str) -> bool:
    if not module.startswith(_PACKAGE):
        return False
    path = BUILT_IN.joinpath(*module.removeprefix(_PACKAGE).split("."))
    helper = (path / name if path.is_dir() else path).with_suffix(".py")
    return helper.is_file() and b"trial.device" in helper.read_bytes()


def _matching(typed: str, known: dict[str, Path]) -> list[str]:
    word = typed.lower().replace("-", "_")
    if matches := [name for name in known if word in (name, *name.split("."))]:
        return matches
    spellings = {spelling: name for name in known for spelling in (name, name.partition(".")[2])}
    spellings.update({path.parent.name: path.parent.name for path in known.values()})
    nearest = get_close_matches(word, spellings, n=1, cutoff=0.5)
    advice = f"Did you mean {spellings[nearest[0]]!r}?" if nearest else "`ftsafe stress --list` lists them."
    raise BadScenario(f"no scenario, library or file is named {typed!r}. {advice}")


def _constant(tree: ast.Module, variable: str, name: str, default: object) -> object:
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if variable in map(ast.unparse, targets):
                try:
                    return ast.literal_eval(node.value)
                except (ValueError, TypeError):
                    raise BadScenario(f"{name}: {variable} must be a literal, as it is read before the run") from None
    return default


def _imports(tree: ast.Module) -> Iterable[tuple[str, str]]:
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from ((node.module, alias.name) for alias in node.names)
