"""Forward-mode AD has one level for the whole process, so two threads' `jvp` calls count as nested."""

from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from ftsafe._overrides.settings import holding
from ftsafe._patching.block_classes import Block, redirect_block_class
from ftsafe._patching.patch import Function, Patch
from ftsafe._torch import names
from ftsafe._torch.eager import unless_compiling


def apply(torch: ModuleType, patch: Patch) -> None:
    redirect_block_class(patch, torch.autograd.forward_ad.dual_level, lambda _, stock: _alone(stock))
    patch.redirect_context(
        names.find(names.FUNCTORCH_TRANSFORMS), "jvp_increment_nesting", unless_compiling(_jvp_alone)
    )


def _jvp_alone(stock: Function) -> Function:
    return lambda *args, **kwargs: _alone(stock(*args, **kwargs))


def _alone(stock: Block) -> AbstractContextManager[Any]:
    return holding("forward-mode AD", object(), lambda: stock)  # no two requests agree
