"""An offload hook loads a layer's weights before each forward and drops them after, under another thread's call.

Every hooked `forward` goes through the model gate, which makes models that offload take turns. It keeps its form, a
partial over the module, so that deepcopy rebinds it and accelerate can take it off again.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from ftsafe._overrides.propagation import propagation_hooks
from ftsafe._patching.patch import Function, Patch, expect
from ftsafe._torch.eager import stays_eager
from ftsafe.shims._sharing import alone_in, call_locked


def apply(module: ModuleType, patch: Patch) -> None:
    if module.__name__ == "accelerate.hooks":
        _gate_forwards(module, patch)
    else:
        # Wrapped, since dynamo has to trace it, so the package's alias needs a wrapper of its own if it exists yet.
        for owner in (module, sys.modules["accelerate.utils"]):
            if owner is module or hasattr(owner, "align_module_device"):
                patch.wrap(owner, "align_module_device", partial(_aligning_alone, module.has_offloaded_params))


def _aligning_alone(is_offloaded: Function, align: Function) -> Function:
    """`align_module_device` loads and drops weights as a forward does, for `save_pretrained` among others."""

    @contextmanager
    def align_alone(module: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        with alone_in(module, what="align_module_device()"), align(module, *args, **kwargs):
            yield

    def choose(module: Any, *args: Any, **kwargs: Any) -> Any:
        return (align_alone if is_offloaded(module) else align)(module, *args, **kwargs)

    return choose


def _gate_forwards(module: ModuleType, patch: Patch) -> None:
    expect(module, "add_hook_to_module", "partial", "_old_forward")
    is_on = [True]
    patch.on_undo(is_on.clear)

    def gating(hooked_forward: Function) -> Function:
        @stays_eager
        def gated(hooked: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_on:
                return hooked_forward(hooked, *args, **kwargs)
            return call_locked(hooked, "forward", hooked_forward, args, kwargs)

        vars(gated)["__wrapped__"] = hooked_forward  # which has it watched, even if it first ran outside any call
        return gated

    def with_gate(add_hook: Function) -> Function:
        def add_hook_with_gate(*args: Any, **kwargs: Any) -> Any:
            hooked = add_hook(*args, **kwargs)
            if isinstance(forward := vars(hooked).get("forward"), partial):
                hooked.forward = partial(gating(forward.func), *forward.args)
                vars(hooked.forward).update(vars(forward))
            return hooked

        return add_hook_with_gate

    patch.on_undo(propagation_hooks.use())
    patch.redirect(module, "add_hook_to_module", with_gate)
