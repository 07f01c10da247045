"""What the environment shims of accelerate, transformers and peft have in common."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

from ftsafe._overrides.environment_blocks import changed
from ftsafe._overrides.private_environment import is_private, private_environment
from ftsafe._patching.patch import Function, Patch, expect, expect_parameters, innermost


def share_patch_environment(patch: Patch, module: object) -> None:
    expect_parameters(module, "patch_environment")
    expect(module, "patch_environment", "environ", "upper")

    def in_turns(stock: Function) -> Function:
        def patch_environment(**variables: object) -> AbstractContextManager[None]:
            wish = {name.upper(): str(value) for name, value in variables.items()}
            block: AbstractContextManager[None]
            block = stock(**variables) if is_private(wish) else changed(wish, f"patch_environment({', '.join(wish)})")
            return block

        return patch_environment

    patch.redirect_context(module, "patch_environment", in_turns)


def keep_writes_private(patch: Patch, owner: object, name: str, variables: Collection[str] | None) -> None:
    """Run `owner.name`, which sets `variables` only to read them back, on a private copy of them."""

    def privately(stock: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with private_environment(variables):
                return stock(*args, **kwargs)

        return call

    patch.redirect_function(innermost(owner, name), privately)
