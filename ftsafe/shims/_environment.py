"""What the environment shims of accelerate, transformers and peft have in common."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

from ftsafe._overrides.environment import Wish, exported_environment, is_layered, is_private, private_environment
from ftsafe._overrides.real_environment import real_environment
from ftsafe._patching.patch import Function, Patch, expect, expect_parameters, innermost


def share_patch_environment(patch: Patch, module: object) -> None:
    expect_parameters(module, "patch_environment")
    expect(module, "patch_environment", "environ", "upper")

    def for_the_request(stock: Function) -> Function:
        def patch_environment(**variables: object) -> AbstractContextManager[None]:
            wish = {name.upper(): str(value) for name, value in variables.items()}
            return own_block(wish, f"patch_environment({', '.join(wish)})", stock(**variables))

        return patch_environment

    patch.redirect_context(module, "patch_environment", for_the_request)
    patch.on_undo(real_environment.use())  # from now, since a child may be about to start when the first block opens


def own_block(wish: Wish, what: str, stock: AbstractContextManager[None]) -> AbstractContextManager[None]:
    return stock if not is_layered() or is_private(wish) else exported_environment(wish, what)


def keep_writes_private(patch: Patch, owner: object, name: str, variables: Collection[str] | None) -> None:
    """Run `owner.name`, which sets `variables` only to read them back, on a private copy of them."""

    def privately(stock: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with private_environment(variables):
                return stock(*args, **kwargs)

        return call

    patch.redirect_function(innermost(owner, name), privately)
