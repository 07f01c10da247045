"""The patterns, recognised in one file's syntax tree. A finding is a place to look, not a proven race."""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from ftsafe.diagnose.audit.handlers import set_then_call
from ftsafe.diagnose.audit.writes import Body, Function, Names, Write

Kind = Literal["global-swap", "environment-write", "per-call-state", "set-then-call"]

_CALLED_PER_REQUEST = re.compile(
    r"(?!(re)?set_|save_)\w*forward|__call__|_?generate|_?(batch_)?(en|de)code(_plus)?|_?(pre|post)process|_?(tokenize|predict|infer)"
    r"|transform|embed|handle(_request)?"
)
_OPENERS = {"__enter__": "__exit__", "__aenter__": "__aexit__", "__init__": "__exit__"}


class Match(NamedTuple):
    line: int
    kind: Kind
    function: str
    targets: tuple[str, ...]


def matches_in(tree: ast.Module, mentions_environment: bool, is_application: bool) -> list[Match]:
    """Return at most one match of each kind for each function."""
    module = Body(tree, Names(), mentions_environment)
    at_import = [write for write in module.writes() if write.owner == "environment"]
    found = [*_match("environment-write", "<module>", at_import)]
    if is_application:
        found += (Match(line, "set-then-call", name, targets) for line, name, targets in set_then_call(tree))
    return sorted([*found, *_in_definitions(module.definitions, module.names, "", mentions_environment)])


def _in_definitions(
    definitions: Iterable[Function | ast.ClassDef], names: Names, prefix: str, environment: bool, is_class: bool = False
) -> Iterator[Match]:
    functions = []
    for node in definitions:
        if isinstance(node, ast.ClassDef):
            members = [each for each in node.body if isinstance(each, Function | ast.ClassDef)]
            found = _in_definitions(members, names, f"{prefix}{node.name}.", environment, is_class=True)
            is_shared = node.name not in names.thread_locals
            yield from (match for match in found if is_shared or match.kind != "per-call-state")
        else:
            body = Body(node, names, environment)
            functions.append((node.name, body, list(body.writes())))
            yield from _in_definitions(body.definitions, body.names, f"{prefix}{node.name}.", environment)

    per_request = _reachable_per_request({name: body for name, body, _ in functions}) if is_class else set()
    targets_of = {name: {write.target for write in writes} for name, _, writes in functions}
    for name, body, writes in functions:
        undone_later = targets_of.get(_OPENERS.get(name, ""), set()) if is_class else set()
        swapped = _swapped(body, writes)
        # A function inside another that takes `self` is a decorator's wrapper, or a replacement for a method.
        is_per_request = name in per_request or (
            bool(prefix) and not is_class and "self" in _own_arguments(body, names)
        )
        shared = [
            write
            for write in writes
            if not write.is_locked
            and not (name == "__init__" and write.owner == "self")
            and (
                (write.owner in ("self", "argument") and write.target in swapped)
                or (write.owner == "self" and is_per_request and not write.target.endswith("()"))
            )
        ]
        swaps = [w for w in writes if w.owner == "global" and (w.target in swapped or w.target in undone_later)]
        yield from _match("global-swap", prefix + name, swaps)
        yield from _match("environment-write", prefix + name, [w for w in writes if w.owner == "environment"])
        yield from _match("per-call-state", prefix + name, shared)


def _own_arguments(body: Body, outer: Names) -> set[str]:
    return body.names.arguments - outer.arguments


def _reachable_per_request(methods: dict[str, Body]) -> set[str]:
    waiting = [name for name in methods if _CALLED_PER_REQUEST.fullmatch(name)]
    reached = set(waiting)
    while waiting:
        called = (methods[waiting.pop()].methods_called() & methods.keys()) - reached
        reached |= called
        waiting += called
    return reached


def _swapped(body: Body, writes: list[Write]) -> set[str]:
    """Return the targets that are written, and later written again to undo that."""
    swapped: set[str] = set()
    seen: dict[str, set[str]] = {}
    for write in writes:
        # A computed name is often spelled differently in the loop that restores it.
        spellings = seen.setdefault(re.sub("<.*>$", "<>", write.target), set())
        # For a global, one half is enough: the other is often in a helper.
        is_half = write.owner == "global" and (write.is_cleanup or write.target == "torch.set_default_dtype()")
        if write.is_swap or is_half or (spellings and (write.is_cleanup or _puts_back(body, write))):
            swapped |= {write.target, *spellings}
        spellings.add(write.target)
    return swapped


def _puts_back(body: Body, write: Write) -> bool:
    """Say whether the value is a variable that was read from the same target, or from its getter."""
    getter = re.sub(r"(?<![a-z])set(?=_?[a-z]\w*\(\)$)", "get", write.target)
    for source in body.sources_of(write.value) if write.value else ():
        if isinstance(source, ast.Call) and getattr(source.func, "id", "") == "getattr" and len(source.args) > 1:
            name = source.args[1]
            attribute = name.value if isinstance(name, ast.Constant) else f"<{ast.unparse(name)}>"
            source = ast.Attribute(source.args[0], str(attribute))
        if ast.unparse(source) == getter:
            return True
    return False


def _match(kind: Kind, function: str, writes: list[Write]) -> Iterator[Match]:
    if writes:
        yield Match(writes[0].line, kind, function, tuple(dict.fromkeys(write.target for write in writes)))
