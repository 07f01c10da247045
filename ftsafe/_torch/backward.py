"""While a request has a block open, its `backward()` runs on the calling thread.

Otherwise autograd runs hooks, custom backward functions and checkpoint recomputations on one thread for each device.
That thread would not see the caller's overrides or hold its locks. Nor would it do to take the request there: the
thread serves every caller, so another's backward that waits on it for a lock would keep the holder's from running.
"""

from typing import Any

import torch

from ftsafe._overrides.propagation import propagation_hooks
from ftsafe._patching.patch import Function
from ftsafe._sync import request
from ftsafe._torch.eager import unless_compiling


@unless_compiling
def _on_the_calling_thread(run_backward: Function) -> Function:
    def run_here(*args: Any, **kwargs: Any) -> Any:
        if not any(block.concerns_backward for block in request.current()):
            return run_backward(*args, **kwargs)
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    return run_here


propagation_hooks.add(torch.autograd.graph, "_engine_run_backward", _on_the_calling_thread)
