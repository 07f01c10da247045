"""Some calls write to the model or its config: dynamic RoPE, per-call overrides, output capture, the static cache.

Every model goes through the gate, where those calls take turns and all others run together. Qwen-VL and its
relatives leave the offset of their positions on the model for the next step, and each call gets its own instead.
"""

from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from ftsafe._models.per_call import own_values
from ftsafe._patching.patch import Patch
from ftsafe._torch.eager import TRACES_SHADOWED_ATTRIBUTES, stays_eager
from ftsafe.shims._sharing import gate_models

_OFFSETS = "rope_deltas"


def apply(module: ModuleType, patch: Patch) -> None:
    gate_models(patch, module.PreTrainedModel)
    if TRACES_SHADOWED_ATTRIBUTES:  # if not, such models take turns
        patch.set(module.PreTrainedModel, _OFFSETS, property(_get_offsets, _set_offsets, _delete_offsets))


# Plain functions, since dynamo cannot guard on the closure of a property's setter.
@stays_eager
def _get_offsets(model: Any) -> Any:
    if _OFFSETS not in model.__dict__:
        raise AttributeError(_OFFSETS)  # so `__getattr__` is asked, as on stock
    offsets = model.__dict__[_OFFSETS]
    return offsets if is_dynamo_compiling() else own_values(model).setdefault(_OFFSETS, offsets)


@stays_eager
def _set_offsets(model: Any, offsets: Any) -> None:
    model.__dict__[_OFFSETS] = offsets
    if not is_dynamo_compiling():
        own_values(model)[_OFFSETS] = offsets


def _delete_offsets(model: Any) -> None:
    _get_offsets(model)
    del model.__dict__[_OFFSETS]
