"""What the shims for process-wide settings have in common."""

from inspect import signature
from typing import Any

from ftsafe._overrides.settings import holding
from ftsafe._patching.patch import Function, Patch
from ftsafe._torch.eager import unless_compiling


def take_turns(patch: Patch, owner: object, name: str, setting: str) -> None:
    """Make the `@contextmanager` `owner.name` share among equal arguments, and take turns otherwise."""

    def in_turns(stock: Function) -> Function:
        parameters = None

        def block(*args: Any, **kwargs: Any) -> Any:
            nonlocal parameters
            stock_block = stock(*args, **kwargs)  # bad arguments raise upstream's error here
            parameters = parameters or signature(stock)
            (bound := parameters.bind(*args, **kwargs)).apply_defaults()
            values = [value if isinstance(value, list) else [value] for value in bound.arguments.values()]
            return holding(setting, values, lambda: stock_block)

        return block

    patch.redirect_context(owner, name, unless_compiling(in_turns))
