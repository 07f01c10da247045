"""`sdpa_kernel`, `cudnn.flags` and their like save, set and restore C++ globals.

Where only certain ops read a flag, each request gets a view of its own. Autograd reads the anomaly flags at every step,
so blocks that disagree on such a flag take turns.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import Any

from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.propagation import propagation_hooks
from ftsafe._overrides.settings import holding
from ftsafe._overrides.staged import View
from ftsafe._patching.block_classes import Block, redirect_block_class
from ftsafe._patching.patch import Function, Patch, expect_parameters
from ftsafe._patching.redirect import clone, unredirected
from ftsafe._torch import names
from ftsafe._torch.backend_flags import Flags, attention_flags, library_flags
from ftsafe._torch.eager import unless_compiling

_COMPILED_BLOCK = "a compiled sdpa_kernel block"
_compiled_blocks: dict[View, ExitStack] = {}


def apply(module: ModuleType, patch: Patch) -> None:
    if module.__name__ != "torch":
        _give_a_view(patch, module, names.EXPORTS_FLAGS, library_flags)
        return
    patch.on_undo(propagation_hooks.use())  # an attention layer may enter a block in every call
    patch.on_undo(attention_flags.unguard)
    patch.on_undo(library_flags.unguard)
    _give_a_view(patch, module.nn.attention, "sdpa_kernel", attention_flags)
    patch.redirect(module.nn.attention, names.SET_ATTENTION_FLAGS, unless_compiling(_in_a_compiled_block))
    for backend in [
        module.backends,
        *(getattr(module.backends, name) for name in ("cudnn", "mkldnn", "nnpack", "miopen")),
    ]:
        _give_a_view(patch, vars(backend).get("m", backend), "flags", library_flags)  # wrapped, to have properties
    _override_einsum_flags(module.backends.opt_einsum.m, patch)
    _take_turns_at_checks(module, patch)


def _give_a_view(patch: Patch, owner: ModuleType, name: str, flags: Flags) -> None:
    def with_a_view(stock: Function) -> Function:
        return lambda *args, **kwargs: flags.block(f"{owner.__name__}.{name}()", stock(*args, **kwargs))

    patch.redirect_context(owner, name, unless_compiling(with_a_view))


def _in_a_compiled_block(stock: Function) -> Function:
    """dynamo, and the graphs that it makes, spell a block as two calls: one sets the flags and one sets them back."""

    def set_flags(*args: Any, **kwargs: Any) -> None:
        if attention_flags.is_callers_alone():  # `sdpa_kernel` itself
            stock(*args, **kwargs)
            return
        if is_first := attention_flags.own_view() is attention_flags.common:
            (block := ExitStack()).enter_context(attention_flags.block(_COMPILED_BLOCK, nullcontext()))
            _compiled_blocks[attention_flags.own_view()] = block
        stock(*args, **kwargs)
        if (view := attention_flags.own_view()) in _compiled_blocks:
            now = attention_flags.call(_COMPILED_BLOCK, attention_flags.read)
            # The order of the kernels, which is a list, does not always come back as it was.
            if all(now[flag] == old for flag, old in view.first_values.items() if is_first or isinstance(old, bool)):
                _compiled_blocks.pop(view).close()

    return set_flags


def _override_einsum_flags(module: ModuleType, patch: Patch) -> None:
    """These two are Python's own globals, which need no guards."""
    expect_parameters(module, "flags", *names.EINSUM_SETTERS)

    @contextmanager
    def flags(*values: object) -> Iterator[None]:
        with Overrides() as scope:
            for (name, setter), value in zip(names.EINSUM_SETTERS.items(), values, strict=True):
                if value is not None:
                    trial = vars(module) | {"enabled": module.enabled}  # upstream's checks, whose store goes nowhere
                    clone(unredirected(getattr(module, setter)), namespace=trial)(value)
                    scope.override(module, name, value)
            yield

    patch.redirect_context(module, "flags", unless_compiling(lambda stock: flags))


def _take_turns_at_checks(torch: ModuleType, patch: Patch) -> None:
    def detect_anomaly(instance: Any, stock: Block) -> Block:
        def make_block() -> Block:
            # It noted the flags when it was made, and they may have been another thread's.
            instance.prev, instance.prev_check_nan = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
            return stock

        return holding("detect_anomaly", instance.check_nan, make_block)

    def sparse_checks(instance: Any, stock: Block) -> Block:
        return holding("check_sparse_tensor_invariants", instance.state, lambda: stock)

    redirect_block_class(patch, torch.autograd.detect_anomaly, detect_anomaly)
    redirect_block_class(patch, torch.sparse.check_sparse_tensor_invariants, sparse_checks)
