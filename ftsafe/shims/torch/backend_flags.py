"""`sdpa_kernel`, `cudnn.flags` and their like save, set and restore C++ globals."""

from types import ModuleType
from typing import Any

from ftsafe._overrides.propagation import propagation_hooks
from ftsafe._overrides.settings import holding
from ftsafe._patching.block_classes import Block, redirect_block_class
from ftsafe._patching.patch import Patch
from ftsafe.shims._settings import take_turns


def apply(torch: ModuleType, patch: Patch) -> None:
    patch.on_undo(propagation_hooks.use())  # an attention layer may enter a block in every call
    take_turns(patch, torch.nn.attention, "sdpa_kernel", "sdpa_kernel")
    backends = [getattr(torch.backends, name) for name in ("cudnn", "mkldnn", "nnpack", "miopen", "opt_einsum")]
    for backend in [torch.backends, *backends]:
        module = vars(backend).get("m", backend)  # most are wrapped, to give their flags properties
        take_turns(patch, module, "flags", f"{module.__name__}.flags")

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
