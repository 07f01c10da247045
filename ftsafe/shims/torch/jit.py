"""`jit.trace` keeps the current trace's module map in a global, and scripting fills one compilation unit."""

from types import ModuleType

from ftsafe.core.errors import NotNeeded
from ftsafe.core.patch import Patch
from ftsafe.scopes.eager import unless_compiling
from ftsafe.shims.torch.tracing_turn import turn


def apply(torch: ModuleType, patch: Patch) -> None:
    if not hasattr(torch.jit, "trace"):
        raise NotNeeded("this version has no TorchScript")
    patch.reroute(torch.jit, "trace", unless_compiling(turn.taking))
    patch.reroute(torch.jit, "trace_module", unless_compiling(turn.taking))
    # Not `script` itself, which resolves names in its caller's frame.
    patch.reroute(torch.jit._recursive, "create_script_module", turn.taking)
