"""`jit.trace` keeps the current trace's module map in a global, and scripting fills one compilation unit."""

from types import ModuleType

from ftsafe._errors import NotNeeded
from ftsafe._patching.patch import Patch
from ftsafe._torch import names
from ftsafe._torch.eager import unless_compiling
from ftsafe.shims.torch._tracing_lock import tracing_alone


def apply(torch: ModuleType, patch: Patch) -> None:
    if not hasattr(torch.jit, "trace") and not hasattr(torch.jit, "script"):
        raise NotNeeded("this version has no TorchScript")
    patch.redirect(torch.jit, "trace", unless_compiling(tracing_alone))
    patch.redirect(torch.jit, "trace_module", unless_compiling(tracing_alone))
    # Not `script` itself, which resolves names in its caller's frame.
    patch.redirect(names.find(names.SCRIPTING), "create_script_module", tracing_alone)
