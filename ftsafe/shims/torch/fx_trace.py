"""An fx trace replaces `Module.__call__` and `Module.__getattr__` for every thread. `make_fx` and export use it too.

Traces take turns, and those two patches act only in the tracing request. fx's other patches need nothing: they
call the original function unless they are given a proxy.
"""

from types import ModuleType
from typing import Any

import torch

from ftsafe._overrides.overrides import Overrides
from ftsafe._overrides.request_local import make_request_local
from ftsafe._patching.patch import Function, Patch, expect, mentions
from ftsafe._sync import request
from ftsafe._torch import names
from ftsafe._torch.eager import unless_compiling
from ftsafe.shims.torch._tracing_lock import include_compiles, only_for_the_tracer, traced, tracing_alone


def apply(module: ModuleType, patch: Patch) -> None:
    if module.__name__.endswith(".convert_frame"):
        include_compiles(module, patch)
    elif module is torch:
        _mend_symbolic_trace(names.find(names.SYMBOLIC_TRACE), patch)
    elif module.__name__.startswith("transformers."):  # transformers 4 patches torch's factories before it calls fx
        patch.wrap(module.HFTracer, "trace", tracing_alone)
        make_request_local(patch, module.HFTracer, "patch_for_tracing", "setattr")
    else:
        patch.wrap(getattr(module, names.MAKE_FX_TRACER), "trace", tracing_alone)


def _mend_symbolic_trace(fx: ModuleType, patch: Patch) -> None:
    expect(fx.Tracer, "trace", "patch_method", "__call__")
    expect(fx_patch := getattr(fx, names.FX_PATCH), "patch", "setattr", "frame_dict", "fn_name", "new_fn")

    def for_this_request(stock_trace: Function) -> Function:
        # The lock's holder owns fx's patcher, so for the length of a trace its methods can be replaced.
        def trace(*args: Any, **kwargs: Any) -> Any:
            with traced("an fx trace", args), Overrides() as scope:
                if not request.lookup(_patch_for_this_request):
                    scope.values[_patch_for_this_request] = True
                    scope.override(fx_patch, "patch", _patch_for_this_request)
                    scope.override(fx_patch, "revert", _revert)
                return stock_trace(*args, **kwargs)

        return trace

    patch.redirect(fx.Tracer, "trace", for_this_request)
    if names.FX_TRACING_FLAG in mentions(fx, "is_fx_tracing"):  # later versions keep it per thread
        for name in {"is_fx_tracing", "is_fx_symbolic_tracing"} & set(vars(fx)):
            patch.redirect(fx, name, unless_compiling(only_for_the_tracer))


def _patch_for_this_request(change: Any) -> None:
    if change.frame_dict is not torch.nn.Module:
        setattr(change.frame_dict, change.fn_name, change.new_fn)
    elif "scope" not in vars(change):
        # A scope for each patch, so that reverting it for a nested compile really brings the original back.
        change.scope = Overrides().__enter__()
        change.scope.override(change.frame_dict, change.fn_name, change.new_fn)


def _revert(change: Any) -> None:
    if change.frame_dict is not torch.nn.Module:
        setattr(change.frame_dict, change.fn_name, change.orig_fn)
    elif scope := vars(change).pop("scope", None):
        scope.close()
