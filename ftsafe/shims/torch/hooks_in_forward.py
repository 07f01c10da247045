"""A forward walks its module's hook dicts while another thread changes them: RuntimeError, or a crash.

Writers take a lock, and the walkers are recompiled to take their snapshots under it. A module without hooks
never reaches that code, so a plain `Module.__call__` runs the same instructions as on stock. A snapshot also leaves out
the hooks that are other requests' own (see `torch.settings`).
"""

import ast
from types import FunctionType, ModuleType
from typing import Any

from ftsafe._errors import ShimError
from ftsafe._patching.patch import Function, Patch, python_function
from ftsafe._patching.redirect import unredirected
from ftsafe._patching.source import SourceUnusable, compile_like, verified_tree
from ftsafe._settings import hooks as own_hooks
from ftsafe._torch import names
from ftsafe._torch.eager import never_compiled
from ftsafe._torch.hook_lock import hook_lock, with_hook_lock

_KINDS = ("forward_hook", "forward_pre_hook", "backward_hook", "full_backward_hook", "full_backward_pre_hook")
_SNAPSHOT = "_ftsafe_snapshot"


def apply(torch: ModuleType, patch: Patch) -> None:
    module = torch.nn.modules.module
    vars(module)[_SNAPSHOT] = _snapshot  # it stays: a forward may be running the recompiled code at undo
    for name in names.HOOK_WALKERS:
        _take_snapshots_in(patch, unredirected(python_function(module.Module, name)))
    for kind in _KINDS:
        patch.wrap(module.Module, f"register_{kind}", with_hook_lock)
        patch.redirect(module, f"register_module_{kind}", with_hook_lock)
    patch.wrap(torch.utils.hooks.RemovableHandle, "remove", with_hook_lock)


@never_compiled
def _snapshot(hooks: Any, with_kwargs: Any = (), arity: int = 0) -> Any:
    if not hooks:
        return {}
    with hook_lock:
        snapshot = dict(hooks.items())
        owners = own_hooks.among(snapshot)
        for hook_id in snapshot.keys() & with_kwargs if with_kwargs else ():
            snapshot[hook_id] = _unless_removed(snapshot[hook_id], arity)
    for hook_id in own_hooks.hidden_among(owners) if owners else ():
        del snapshot[hook_id]
    return snapshot


def _unless_removed(hook: Function, arity: int) -> Function:
    """Removing a hook also removes the note that it takes kwargs, so torch would call it an argument short."""
    return lambda *args: hook(*args) if len(args) == arity else None


def _take_snapshots_in(patch: Patch, function: FunctionType) -> None:
    stock = function.__code__
    try:
        tree = verified_tree(stock)
    except SourceUnusable as error:
        raise ShimError(f"Module.{function.__name__} cannot be recompiled: {error}") from None

    nodes = list(ast.walk(tree))
    dicts = {ast.unparse(node) for node in nodes if _last_name(node).endswith("_with_kwargs")}
    walks = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr in ("items", "values")]
    walks = [walk for walk in walks if _last_name(walk.value).endswith("_hooks")]
    if not walks:
        raise ShimError(f"Module.{function.__name__} no longer walks the hook dicts")
    for walk in walks:
        hooks = ast.unparse(walk.value)
        flags = f", {hooks}_with_kwargs, {3 if '_pre_' in hooks else 4}" if f"{hooks}_with_kwargs" in dicts else ""
        choice = ast.parse(
            f"{hooks} if torch.compiler.is_dynamo_compiling() else {_SNAPSHOT}({hooks}{flags})", mode="eval"
        )
        for node in ast.walk(choice.body):
            ast.copy_location(node, walk.value)
        walk.value = choice.body

    def undo() -> None:
        if (holder := unredirected(function)).__code__ is mended:
            holder.__code__ = stock

    function.__code__ = mended = compile_like(tree, stock)
    patch.on_undo(undo)


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
