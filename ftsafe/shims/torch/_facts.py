"""What is known of torch's own modules, for `_models.facts`."""

from functools import partial
from typing import Any

import torch

from ftsafe._models import facts
from ftsafe._torch import names
from ftsafe._torch.conversions import is_converted, tensors_of

facts.shared_by_replicas.add("ProcessGroup")
facts.not_parts.update(("ProcessGroup", "ScriptMethod"))  # the second refers to the module that was scripted
facts.not_replicable.update(
    DistributedDataParallel="its gradient hooks belong to one process group; replicate its .module",
    FullyShardedDataParallel="FSDP gathers and frees its weights in every call",
    FSDPModule="FSDP gathers and frees its weights in every call",
)

_DTYPES = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_DEVICES = ("cpu", "cuda", "xpu", "mtia", "ipu")
_OTHERS = ("to", "to_empty", "type", "share_memory", "apply", "load_state_dict", "train", "eval", "requires_grad_")


def _has_mode(modules: list[Any], mode: bool = True) -> bool:
    return all(module.training is mode for module in modules)


def _has_gradients(modules: list[Any], requires_grad: bool = True) -> bool:
    return all(weight.requires_grad is requires_grad for weight in tensors_of(modules, names.PARAMETERS))


def _is_on(kind: str, modules: list[Any], device: Any = None) -> bool:
    return is_converted(modules, torch.device(kind, device) if type(device) is int else device or kind)


facts.changes["torch"] = "|".join((*_DTYPES, *_DEVICES, *_OTHERS, names.CONVERT))
facts.is_so_already.update(
    {name: partial(is_converted, dtype=dtype) for name, dtype in _DTYPES.items()},
    **{kind: partial(_is_on, kind) for kind in _DEVICES},
    to=is_converted,
    train=_has_mode,
    eval=partial(_has_mode, mode=False),
    requires_grad_=_has_gradients,
)
