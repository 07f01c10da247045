"""Set, then call: a function changes a model or its kin that every request shares, and then uses it.

Shared means a global, something on an app, what a cached function returns, or what an app's factory gives its routes.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from ftsafe.diagnose.audit.writes import Body, Function, Names, assignments, is_lock, last_name

Chain = tuple[str, ...]
"""`models["a"].config` is ("models", "['a']", ".config")."""

_SETTER = re.compile(
    r"(set|enable|disable|(un)?load|(un)?merge|(un)?fuse)_\w+|add_(special_)?tokens|add_adapter|train|half|update"
)
_USE = re.compile(r"\.(generate\w*|forward|(batch_)?(en|de)code\w*|tokenize|pad|apply_chat_template|predict|step)")
_ML_NAME = re.compile(
    r"model|tokeni[sz]er|pipe|scheduler|processor|(en|de)coder|(?<![a-z])(tok|net|llm|unet|vae)\b", re.I
)
_ML_MAKER = re.compile(
    r"from_pretrained|from_config|pipeline|\b(torch|transformers|diffusers|peft|sentence_transformers)\."
)
_SET_UP = re.compile(
    r"_*(main|lifespan|(on_)?(start_?up|shutdown)|set_?up|init|load|warm_?up|create|build|make)(_\w*)?"
)
_SET_UP_DECORATORS = {"on_event", "before_first_request", "before_serving", "fixture", "cache", "lru_cache"}
_ROUTES = {"get", "post", "put", "patch", "delete", "route", "api_route", "websocket", "task", "api"}
_ON_AN_APP = re.compile(r"(^|\.)(current_)?app(lication)?\b")
_HOLDERS = {".state", ".ctx", ".app", ".extensions"}


class _Step(NamedTuple):
    statement: ast.stmt
    guards: frozenset[ast.AST]
    """The blocks around it that keep other requests out."""


def set_then_call(tree: ast.Module) -> Iterator[tuple[int, str, tuple[str, ...]]]:
    """Yield the line, the function and what is set."""
    module = _Module(tree)
    yield from module.search(module.body, "", set())


class _Module:
    def __init__(self, tree: ast.Module) -> None:
        self.body = Body(tree, Names(), False)
        self.functions = {node.name: node for node in self.body.definitions if isinstance(node, Function)}
        self.packages = {
            (alias.asname or alias.name).partition(".")[0]: alias.name
            for node in ast.walk(tree)
            if isinstance(node, ast.Import)
            for alias in node.names
        }
        self.models = {
            _chain_of(target)
            for node in ast.walk(tree)
            if isinstance(node, ast.Assign | ast.AnnAssign)
            for target, value in assignments(node)
            if isinstance(value, ast.Call) and _ML_MAKER.search(self.body.names.spelled_out(value.func))
        }

    def search(self, outer: Body, prefix: str, enclosing: set[str]) -> Iterator[tuple[int, str, tuple[str, ...]]]:
        pending = [(prefix, node) for node in outer.definitions]
        for prefix, node in pending:
            if isinstance(node, ast.ClassDef):
                members = (each for each in node.body if isinstance(each, Function | ast.ClassDef))
                pending += [(f"{prefix}{node.name}.", member) for member in members]
                continue
            body = Body(node, Names(thread_locals=outer.names.thread_locals), False)
            own = body.names.arguments | body.names.locals
            decorators = {last_name(getattr(each, "func", each)) for each in node.decorator_list}
            is_route = not _ROUTES.isdisjoint(decorators)
            is_set_up = (_SET_UP.fullmatch(node.name) and not is_route) or decorators & _SET_UP_DECORATORS
            is_guarded = any(_is_guard(each) or "synchroni" in ast.unparse(each) for each in node.decorator_list)
            if not is_set_up and not is_guarded:
                private = own | body.names.thread_locals | (set() if is_route else enclosing)
                if found := list(_Handler(self, node, private).stores_then_used()):
                    yield found[0][0], prefix + node.name, tuple(dict.fromkeys(target for _, target in found))
            yield from self.search(body, f"{prefix}{node.name}.", enclosing | own)


class _Handler:
    def __init__(self, module: _Module, function: Function, private: set[str]) -> None:
        self._module, self._private = module, private
        self._steps = list(_steps_in(function, frozenset()))
        self._aliases: dict[str, Chain] = {}

    def stores_then_used(self) -> Iterator[tuple[int, str]]:
        waiting: list[tuple[_Step, Chain, str]] = []
        for step in self._steps:
            if any(last_name(call.func) == "acquire" for call in _calls_in(step.statement)):
                return
            for entry in waiting.copy():
                store, changed, target = entry
                if not store.guards & step.guards and any(
                    self._uses(each, changed) for each in _calls_in(step.statement)
                ):
                    waiting.remove(entry)
                    yield store.statement.lineno, target
            waiting += [(step, *store) for store in self._stores_in(step.statement)]
            for name, value in assignments(step.statement):
                if isinstance(name, ast.Name) and name.id in self._private:
                    self._aliases[name.id] = self._shared(value)

    def _stores_in(self, statement: ast.stmt) -> Iterator[tuple[Chain, str]]:
        """Yield each shared object that is changed, and how that is spelt."""
        for target, _ in assignments(statement):
            if isinstance(target, ast.Attribute | ast.Subscript):
                yield self._shared(target.value), ast.unparse(target)
        for call in () if isinstance(statement, ast.With | ast.AsyncWith) else _calls_in(statement):
            if isinstance(call.func, ast.Attribute) and _SETTER.fullmatch(call.func.attr):
                yield self._shared(call.func.value), f"{ast.unparse(call.func)}()"
            elif last_name(call.func) == "setattr" and call.args:
                yield self._shared(call.args[0]), f"setattr({', '.join(map(ast.unparse, call.args[:2]))})"

    def _shared(self, node: ast.expr | None) -> Chain:
        """Return the expression with its aliases spelt out, or nothing if it is the request's own."""
        if isinstance(node, ast.Call):
            getter = self._module.functions.get(ast.unparse(node.func))
            is_cached = getter and any("cache" in ast.unparse(each) for each in getter.decorator_list)
            return (ast.unparse(node),) if is_cached else ()
        if isinstance(node, ast.Name):
            return self._aliases.get(node.id, ()) if node.id in self._private else (node.id,)
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return ()
        if inner := self._shared(node.value):
            return *inner, _link_of(node)
        chain = _chain_of(node)
        return chain if _ON_AN_APP.search("".join(chain)) else ()

    def _uses(self, call: ast.Call, changed: Chain, depth: int = 3) -> bool:
        if not changed or self._module.packages.get(changed[0], "").startswith(("torch", "os", "sys")):
            return False
        # The object may be handed to a worker or a helper, as in `to_thread(model.generate, ...)`.
        for position, node in enumerate([call.func, *call.args, *(each.value for each in call.keywords)]):
            used = self._shared(node)
            is_method = bool(used and _USE.fullmatch(used[-1]))
            owner = used[: len(used) - is_method]
            if owner and owner == changed[: len(owner)] and owner[-1] not in _HOLDERS:
                is_called = is_method or position == 0
                is_model = owner in self._module.models or _ML_NAME.search(owner[-1])
                if is_called or (is_model and last_name(call.func) not in ("setattr", "getattr", "print", "len")):
                    return True
            if depth and isinstance(node, ast.Name) and (helper := self._module.functions.get(node.id)):
                names = Body(helper, Names(), False).names
                inside = _Handler(self._module, helper, names.arguments | names.locals)
                calls = (each for step in inside._steps for each in _calls_in(step.statement))
                if any(inside._uses(each, changed, depth - 1) for each in calls):
                    return True
        return False


def _steps_in(node: ast.AST, guards: frozenset[ast.AST]) -> Iterator[_Step]:
    if isinstance(node, ast.With | ast.AsyncWith) and any(_is_guard(item.context_expr) for item in node.items):
        guards |= {node}
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
            if isinstance(child, Function | ast.ClassDef):
                continue
            if isinstance(child, ast.stmt):
                yield _Step(child, guards)
            yield from _steps_in(child, guards)


def _calls_in(statement: ast.stmt) -> Iterator[ast.Call]:
    parts = (part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr | ast.withitem))
    return (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call))


def _is_guard(node: ast.expr) -> bool:
    while isinstance(node, ast.Call | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    is_named_so = re.search(r"exclusive|semaphore|condition|^(sem|cond|cv)$", last_name(node).lower())
    return bool(is_named_so or is_lock(node) or (isinstance(node, ast.Attribute) and _is_guard(node.value)))


def _chain_of(node: ast.expr) -> Chain:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return *_chain_of(node.value), _link_of(node)
    return (ast.unparse(node),)


def _link_of(node: ast.Attribute | ast.Subscript) -> str:
    return f".{node.attr}" if isinstance(node, ast.Attribute) else f"[{ast.unparse(node.slice)}]"
