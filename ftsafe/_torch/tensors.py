"""Look at a tensor without the program noticing: no mode sees it, no trace records it, and no capture is broken."""

from typing import Any

import torch

from ftsafe._process.interrupts import pass_on_interruption

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_ELEMENTS = 1024


def memory_of(tensor: Any) -> int:
    """Return a number that a tensor has in common with its views, and with no other living object."""
    try:
        address: int = torch._C._storage_address(tensor)
    except RuntimeError as error:  # sparse tensors and functorch's wrappers have no storage
        pass_on_interruption(error)
        return id(tensor)
    return address


def are_equal(first: Any, second: Any) -> bool:
    """Say whether two small tensors are sure to hold the same values."""
    with torch._C.DisableTorchFunction():
        return (
            _can_be_read(first)
            and _can_be_read(second)
            and (first.dtype, first.device) == (second.dtype, second.device)
            and torch.equal(first, second)
        )


def is_on_the_host(tensor: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return bool(tensor.is_cpu)


def version_of(tensor: Any) -> int:
    """Return a count that most writes in place move. An inference tensor has none."""
    with torch._C.DisableTorchFunction():
        return 0 if tensor.is_inference() else int(tensor._version)


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that an operator says it writes. It may be a custom one."""
    kind = type(operator)
    if kind.__name__ == "CustomOpDef":
        return written_arguments(operator._opoverload)
    if issubclass(kind, torch._ops.OpOverloadPacket):
        return [each for name in operator.overloads() for each in written_arguments(getattr(operator, name))]
    arguments = operator._schema.arguments if issubclass(kind, torch._ops.OpOverload) else ()
    written = (pair for pair in enumerate(arguments) if pair[1].alias_info and pair[1].alias_info.is_write)
    return [(-1 if argument.kwarg_only else position, argument.name) for position, argument in written]


def _can_be_read(tensor: Any) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and tensor.numel() <= _MOST_ELEMENTS
        and memory_of(tensor) != id(tensor)
        and not (torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())
        and (tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing()))
    )
