"""Upstream's own function, with its stores to process-wide names sent to a Overrides.

For the declared names only:

    owner.NAME = value        ->  scope[owner, "NAME"] = value
    owner.NAME                ->  scope[owner, "NAME"]
    global NAME; NAME = ...   ->  scope[this_module, "NAME"] = ...      (and its loads)
    setattr(...)              ->  scope.setattr(...)                    (with delattr; getattr always)

A subscript can stand wherever a name or an attribute can, so tuple targets and `+=` need no special case.
`scope` is a new first parameter, which ties the stores to one entry rather than to the thread that resumes it.
Stores made in a called function, or into a dict, are not redirected.
"""

import ast
import sys
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import Any

from ftsafe._overrides.flags import flag_key
from ftsafe._overrides.overrides import Overrides, read
from ftsafe._overrides.proxies import ABSENT
from ftsafe._patching.redirect import clone
from ftsafe._patching.source import SourceUnusable, compile_like, verified_tree
from ftsafe._sync.request import lookup

_PARAMETER = "_ftsafe_stores"
_WRITERS = ("setattr", "delattr")


class Stores:
    """The first argument of a rewritten function. It scopes modules and classes, which are process-wide."""

    def __init__(self, scope: Overrides, function: FunctionType) -> None:
        self._scope = scope
        self.module = sys.modules.get(function.__globals__["__name__"])

    def __getitem__(self, target: tuple[object, str]) -> Any:
        return self.getattr(*target)

    def __setitem__(self, target: tuple[object, str], value: object) -> None:
        self.setattr(*target, value)

    def __delitem__(self, target: tuple[object, str]) -> None:
        self.delattr(*target)

    def getattr(self, owner: object, name: str, default: Any = ABSENT) -> Any:
        own = lookup(flag_key(owner, name), ABSENT)
        return read(owner, name, default) if own is ABSENT else own

    def setattr(self, owner: object, name: str, value: object) -> None:
        if isinstance(owner, type | ModuleType):
            self._scope.override(owner, name, value)
        elif isinstance(owner, FunctionType):  # a flag kept on a function: only rewritten code will see it
            self._scope.values[flag_key(owner, name)] = value
        else:
            setattr(owner, name, value)

    def delattr(self, owner: object, name: str) -> None:
        if isinstance(owner, type | ModuleType):
            self._scope.override(owner, name, ABSENT)
        else:
            delattr(owner, name)


def rewritten(function: FunctionType, names: Collection[str]) -> FunctionType:
    """Return a twin of `function` that takes a `Stores` first. Declare "setattr" to redirect its calls."""
    code = function.__code__
    tree = verified_tree(code)
    declared_global = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    redirect = _Redirect(names, declared_global.intersection(names))
    tree.body = [redirect.visit(statement) for statement in tree.body]
    if missing := set(names) - redirect.stored:
        raise SourceUnusable(f"it no longer stores to {', '.join(sorted(missing))}")
    tree.args.posonlyargs.insert(0, ast.arg(_PARAMETER))
    return clone(function, compile_like(tree, code))


class _Redirect(ast.NodeTransformer):
    def __init__(self, names: Collection[str], global_names: Collection[str]) -> None:
        self._names = names
        self._global_names = global_names
        self.stored: set[str] = set()

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        return self._subscript(node.value, node.attr, node) if node.attr in self._names else node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._global_names:
            return self._subscript(_member("module"), node.id, node)
        if isinstance(node.ctx, ast.Load) and (
            node.id == "getattr" or (node.id in _WRITERS and "setattr" in self._names)
        ):
            self.stored.add(node.id)
            return ast.copy_location(_member(node.id), node)
        return node

    def _subscript(self, owner: ast.expr, name: str, node: ast.Attribute | ast.Name) -> ast.expr:
        if isinstance(node.ctx, ast.Store):
            self.stored.add(name)
        target = ast.Tuple([owner, ast.Constant(name)], ast.Load())
        return ast.copy_location(ast.Subscript(ast.Name(_PARAMETER, ast.Load()), target, node.ctx), node)


def _member(name: str) -> ast.Attribute:
    return ast.Attribute(ast.Name(_PARAMETER, ast.Load()), name, ast.Load())
