"""Forward-mode AD has one level for the whole process, so two threads' `jvp` calls count as nested."""

from _thread import get_ident
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from ftsafe._patching.block_classes import Block, redirect_block_class
from ftsafe._patching.patch import Function, Patch
from ftsafe._sync.settings import holding
from ftsafe._torch.eager import unless_compiling


def apply(torch: ModuleType, patch: Patch) -> None:
    redirect_block_class(patch, torch.autograd.forward_ad.dual_level, lambda _, stock: _alone(stock))
    patch.redirect_context(torch._functorch.eager_transforms, "jvp_increment_nesting", unless_compiling(_jvp_alone))


def _jvp_alone(stock: Function) -> Function:
    return lambda: _alone(stock())


def _alone(stock: Block) -> AbstractContextManager[Any]:
    return holding("forward-mode AD", get_ident(), lambda: stock)  # no two threads agree
