"""`fork_rng`, checkpointing and the compiler save the default generators and put them back, for every thread.

Beside other flows of work, each such stretch gets a view of its own. So does a checkpoint's forward pass, whose draws
can be made again only if nobody else drew between them.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import torch

from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.staged import others_may_run
from ftsafe._patching.patch import Function, Patch, expect, innermost
from ftsafe._sync.request import lookup
from ftsafe._torch import names
from ftsafe._torch.eager import stays_eager, unless_compiling
from ftsafe._torch.rng_shared import PRIVATELY, guard_every_use
from ftsafe._torch.shared_generators import own_view_of_generators
from ftsafe.shims.torch._python_generator import spare_pythons_generator


def apply(module: ModuleType, patch: Patch) -> None:
    if module.__name__ == "torch":
        expect(module.random, "fork_rng", "get_rng_state", "set_rng_state")
        patch.redirect_context(module.random, "fork_rng", _block_with_a_view)
        patch.redirect(names.find(names.VMAP), names.CHUNKED_VMAP, _recorded)
    elif hasattr(module, "run_with_rng_state"):  # what a checkpoint is compiled into
        patch.wrap(type(module.run_and_save_rng_state), "__call__", _recorded)
        patch.wrap(type(module.run_with_rng_state), "__call__", _with_a_view)
    elif module.__name__ == "torch.utils.checkpoint":
        name = names.RUN_CHECKPOINT if hasattr(module, names.RUN_CHECKPOINT) else "checkpoint"
        patch.redirect_function(innermost(module, name), _recorded)
    elif hasattr(module, "aot_function"):
        patch.wrap(module, "patch", _muting_only_the_compiler)
    else:
        patch.redirect(module, "trace_frame", _with_a_view)
        patch.redirect_context(sys.modules[names.DYNAMO_UTILITIES], "preserve_rng_state", _block_with_a_view)
        spare_pythons_generator(module, patch)


def _muting_only_the_compiler(stock: Function) -> Function:
    """AOTAutograd mocks `set_rng_state` while it traces, and another request's rewind would do nothing."""

    @contextmanager
    def muted(replacement: object) -> Iterator[object]:
        with Overrides() as scope:
            scope.override(torch.cuda, "set_rng_state", replacement)
            yield replacement

    def mock(*args: Any, **kwargs: Any) -> Any:
        is_mute = len(args) == 2 and args[0] == "torch.cuda.set_rng_state" and not kwargs
        return muted(args[1]) if is_mute else stock(*args, **kwargs)

    return mock


def _needs_a_view() -> bool:
    if not others_may_run() or lookup(PRIVATELY) is not None:
        return False
    guard_every_use()
    return True


@unless_compiling
def _block_with_a_view(stock: Function) -> Function:
    @contextmanager
    def with_a_view(block: AbstractContextManager[Any], devices: object) -> Iterator[Any]:
        # A thread that starts during a compilation or a graph's recording does not draw for it.
        options = {"may_start_cuda": devices != [], "is_inherited": stock.__name__ == "fork_rng"}
        with own_view_of_generators(f"{stock.__name__}()", **options), block as value:
            yield value

    def make_block(*args: Any, **kwargs: Any) -> Any:
        block = stock(*args, **kwargs)
        devices, is_enabled = args[:2] if stock.__name__ == "fork_rng" else (None, True)  # a redirect passes them so
        return with_a_view(block, devices) if is_enabled and _needs_a_view() else block

    return make_block


def _with_a_view(stock: Function) -> Function:
    return _calling(stock, records=False)


def _recorded(stock: Function) -> Function:
    return _calling(stock, records=True)


def _calling(stock: Function, *, records: bool) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or kwargs.get("preserve_rng_state") is False or not _needs_a_view():
            return stock(*args, **kwargs)
        with own_view_of_generators(
            f"{stock.__name__}()", (args, kwargs) if records else None, may_start_cuda=not records
        ):
            return stock(*args, **kwargs)

    return stays_eager(call)
