"""What a function writes to, and whose that is.

Only statements are walked, not every expression: that is what keeps an audit of transformers within seconds.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

Function = ast.FunctionDef | ast.AsyncFunctionDef
Owner = Literal["global", "environment", "self", "argument"]

_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
_ENVIRONMENT_METHODS = {"pop", "popitem", "update", "setdefault", "clear", "__setitem__", "__delitem__"}
_ENVIRONMENT_CALLS = {"os.putenv", "os.unsetenv", "patch_environment", "clear_environment"}
_PATCHERS = re.compile(r"(unittest\.)?mock\.patch(\.(object|dict|multiple))?")
_SETTER = re.compile(r"_?set_?[a-z]\w*|use_deterministic_algorithms|chdir")
_THREAD_LOCAL_SETTERS = re.compile(r"set_(grad_enabled|autocast_\w+|device|stream|eval_frame|trace)|set(up|default)\w*")


@dataclass(frozen=True)
class Write:
    target: str
    owner: Owner
    line: int
    value: ast.expr | None
    is_cleanup: bool
    """In a `finally`, or after a `yield`."""
    is_locked: bool
    is_swap: bool = False
    """Both halves at once, as in `mock.patch`."""


@dataclass
class Names:
    """What the names of one module, or of one function in it, stand for."""

    imports: dict[str, str] = field(default_factory=dict)
    thread_locals: set[str] = field(default_factory=set)
    arguments: set[str] = field(default_factory=set)
    locals: set[str] = field(default_factory=set)
    declared_global: set[str] = field(default_factory=set)

    def spelled_out(self, node: ast.expr) -> str:
        first, dot, rest = ast.unparse(node).partition(".")
        return self.imports.get(first, first) + dot + rest


def statements(
    node: ast.AST, is_cleanup: bool = False, is_locked: bool = False
) -> Iterator[tuple[ast.stmt, bool, bool]]:
    """Yield (statement, is in a `finally`, is under a lock), in source order, without entering definitions."""
    if isinstance(node, ast.With):
        is_locked = is_locked or any(is_lock(item.context_expr) for item in node.items)
    for block in _BLOCKS:
        for child in getattr(node, block, ()):
            is_final = is_cleanup or block == "finalbody"
            if isinstance(child, ast.stmt):
                yield child, is_final, is_locked
            if not isinstance(child, ast.Assign | ast.Expr | ast.Return | Function | ast.ClassDef):
                yield from statements(child, is_final, is_locked)


class Body:
    """One function's own statements, or a module's."""

    def __init__(self, node: Function | ast.Module, outer: Names, mentions_environment: bool) -> None:
        self.names = Names(dict(outer.imports), outer.thread_locals, set(outer.arguments), set(outer.locals))
        self.definitions: list[Function | ast.ClassDef] = []
        self._is_module = isinstance(node, ast.Module)
        self._mentions_environment = mentions_environment
        self._statements = list(statements(node))
        if not isinstance(node, ast.Module):
            listed = node.args
            self.names.arguments |= {each.arg for each in (*listed.posonlyargs, *listed.args, *listed.kwonlyargs)}
            self.names.locals |= {each.arg for each in (listed.vararg, listed.kwarg) if each}
        for statement, _, _ in self._statements:
            self._bind(statement)

    def writes(self) -> Iterator[Write]:
        has_yielded = False
        for statement, is_final, is_locked in self._statements:
            value = getattr(statement, "value", None)
            for target, owner, stored, is_swap in self._writes_of(statement):
                yield Write(target, owner, statement.lineno, stored, is_final or has_yielded, is_locked, is_swap)
            has_yielded = has_yielded or isinstance(value, ast.Yield | ast.YieldFrom)

    def methods_called(self) -> set[str]:
        """Return the `self.NAME(...)` calls that are a statement's whole value."""
        values = (getattr(statement, "value", None) for statement, _, _ in self._statements)
        called = (value.func for value in values if isinstance(value, ast.Call))
        return {f.attr for f in called if isinstance(f, ast.Attribute) and getattr(f.value, "id", "") == "self"}

    def sources_of(self, value: ast.expr) -> Iterator[ast.expr]:
        """Yield what was assigned to the variable `value`."""
        for statement, _, _ in self._statements:
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
                for target, source in assignments(statement):
                    if isinstance(value, ast.Name) and getattr(target, "id", None) == value.id and source is not None:
                        yield source

    def _bind(self, statement: ast.stmt) -> None:
        names = self.names
        if isinstance(statement, Function | ast.ClassDef):
            self.definitions.append(statement)
            self._bind_name(statement.name)
            if isinstance(statement, ast.ClassDef) and any(map(self._makes_thread_local, statement.bases)):
                names.thread_locals.add(statement.name)
        elif isinstance(statement, ast.Import):
            names.imports.update({alias.asname: alias.name for alias in statement.names if alias.asname})
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names.imports.update(
                {each.asname or each.name: f"{statement.module}.{each.name}" for each in statement.names}
            )
        elif isinstance(statement, ast.Global):
            names.declared_global.update(statement.names)
        for handler in getattr(statement, "handlers", ()):
            self._bind_name(handler.name or "")
        for target, value in assignments(statement):
            if isinstance(target, ast.Name) and not _is_module(value):
                self._bind_name(target.id)
                if isinstance(value, ast.Call) and self._makes_thread_local(value.func):
                    names.thread_locals.add(target.id)
                elif self._mentions_environment and value is not None and self._is_environment(value):
                    names.imports[target.id] = "os.environ"

    def _bind_name(self, name: str) -> None:
        if not self._is_module and name not in self.names.declared_global:
            self.names.locals.add(name)

    def _makes_thread_local(self, node: ast.expr) -> bool:
        return last_name(node) in ("local", "ContextVar", *self.names.thread_locals)

    def _is_environment(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name | ast.Attribute) and self.names.spelled_out(node).startswith("os.environ")

    def _writes_of(self, statement: ast.stmt) -> Iterator[tuple[str, Owner, ast.expr | None, bool]]:
        for target, value in assignments(statement):
            whole = target.value if isinstance(target, ast.Subscript) else target
            if self._mentions_environment and not isinstance(target, ast.Name) and self._is_environment(whole):
                yield self.names.spelled_out(target), "environment", value, False
            elif owner := self._owner_of(target):
                yield ast.unparse(target), owner, value, False
        for call in self._calls_in(statement):
            yield from self._writes_of_call(call, is_entered=isinstance(statement, ast.With))

    def _calls_in(self, statement: ast.stmt) -> Iterator[ast.Call]:
        parts = [item.context_expr for item in getattr(statement, "items", ())]
        parts += filter(None, (getattr(statement, "value", None), getattr(statement, "test", None)))
        for part in parts:
            nested = ast.walk(part) if self._mentions_environment else [part]
            yield from (node for node in nested if isinstance(node, ast.Call))

    def _writes_of_call(self, call: ast.Call, is_entered: bool) -> Iterator[tuple[str, Owner, ast.expr | None, bool]]:
        last = last_name(call.func)
        arguments = call.args
        if self._mentions_environment and isinstance(call.func, ast.Name | ast.Attribute):
            name = self.names.spelled_out(call.func)
            is_patched = bool(
                _PATCHERS.fullmatch(name) and arguments and "os.environ" in self.names.spelled_out(arguments[0])
            )
            is_method = name.startswith("os.environ") and last in _ENVIRONMENT_METHODS
            if is_patched or is_method or {name, last} & _ENVIRONMENT_CALLS:
                yield f"{name}({ast.unparse(arguments[0]) if arguments else ''})", "environment", None, False
                return
        if last in ("setattr", "delattr") and len(arguments) > 1:
            attribute = (
                arguments[1].value if isinstance(arguments[1], ast.Constant) else f"<{ast.unparse(arguments[1])}>"
            )
            if owner := self._owner_of(target := ast.Attribute(arguments[0], str(attribute))):
                yield ast.unparse(target), owner, arguments[2] if len(arguments) > 2 else None, False
        elif last == "register_buffer" and arguments and isinstance(call.func, ast.Attribute):
            if owner := self._owner_of(call.func):
                yield f"{ast.unparse(call.func)}({ast.unparse(arguments[0])})", owner, None, False
        elif is_entered and arguments and _PATCHERS.fullmatch(self.names.spelled_out(call.func)):
            yield f"mock.patch({', '.join(map(ast.unparse, arguments[:2]))})", "global", None, True
        elif not is_entered and _SETTER.fullmatch(last) and not _THREAD_LOCAL_SETTERS.search(last):
            subject = call.func if isinstance(call.func, ast.Attribute) else ast.Attribute(call.func, "")
            if owner := self._owner_of(subject):
                yield f"{ast.unparse(call.func)}()", owner, arguments[-1] if arguments else None, False

    def _owner_of(self, target: ast.expr) -> Owner | None:
        names, root = self.names, target
        if isinstance(target, ast.Name):
            return "global" if target.id in names.declared_global else None
        is_class = False
        while isinstance(root, ast.Attribute | ast.Subscript):
            is_class = is_class or (root is not target and getattr(root, "attr", "") == "__class__")
            root = root.value
        if isinstance(root, ast.Call):
            return "global" if getattr(root.func, "id", "") in ("type", "globals") else None
        if not isinstance(root, ast.Name) or root.id in names.thread_locals:
            return None
        if root.id == "cls" or is_class:
            return "global"
        if root.id == "self":
            return "self"
        if root.id in names.arguments or root.id in names.locals:
            # A local may be another name for something shared. Its items are nearly always a call's own.
            return "argument" if isinstance(target, ast.Attribute) else None
        return "global"


def assignments(statement: ast.stmt) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    if isinstance(statement, ast.Assign | ast.Delete):
        for target in statement.targets:
            yield from _unpacked(target, getattr(statement, "value", None))
    elif isinstance(statement, ast.AnnAssign) and statement.value is not None:
        yield statement.target, statement.value
    elif isinstance(statement, ast.AugAssign | ast.For | ast.AsyncFor):
        yield from _unpacked(statement.target, None)
    elif isinstance(statement, ast.With | ast.AsyncWith):
        for item in statement.items:
            yield from _unpacked(item.optional_vars, None) if item.optional_vars else ()


def _unpacked(target: ast.expr, value: ast.expr | None) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    if not isinstance(target, ast.Tuple | ast.List):
        yield target.value if isinstance(target, ast.Starred) else target, value
        return
    values = value.elts if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts) else None
    for position, each in enumerate(target.elts):
        yield from _unpacked(each, values[position] if values else None)


def is_lock(node: ast.expr) -> bool:
    return bool(re.search(r"(?<![bc])lock|mutex", last_name(node).lower()))


def last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _is_module(node: ast.expr | None) -> bool:
    """Recognise `sys.modules[name]` and `import_module(name)`."""
    if isinstance(node, ast.Subscript):
        return isinstance(node.value, ast.Attribute) and ast.unparse(node.value) == "sys.modules"
    return isinstance(node, ast.Call) and last_name(node.func) in ("import_module", "__import__")
