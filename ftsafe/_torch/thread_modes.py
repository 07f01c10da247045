"""torch's per-thread modes, by the quick ways. The public ones would be much of a pool task's cost."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
"""Leaves out mps."""
set_grad_enabled = torch._C._set_grad_enabled

Mode = tuple[Callable[[], Any], Callable[[Any], object]]
"""How to read one, and how to put back what was read."""

_guards_left_open: list[Any] = []


def _set_inference_mode(is_on: bool) -> None:
    # Only a guard can set it, and one that is freed sets it back.
    _guards_left_open.append(guard := torch._C._InferenceMode(is_on))
    guard.__enter__()


def _function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack() if torch._C._len_torch_function_stack() else []


def _set_function_modes(modes: list[Any]) -> None:
    torch.set_default_device(None)  # which is one of them, and has a note of its own
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        if isinstance(mode, torch.utils._device.DeviceContext):
            torch.set_default_device(mode.device)
        else:
            torch._C._push_on_torch_function_stack(mode)


def _leave_dispatch_modes(depth: int) -> None:
    for mode in reversed(torch.utils._python_dispatch._get_current_dispatch_mode_stack()[depth:]):
        mode.__exit__(None, None, None)


def _leave_saved_tensors_hooks(hooks: object) -> None:
    while _saved_tensors_hooks() not in (hooks, None):
        torch._C._autograd._pop_saved_tensors_default_hooks()


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _set_autocast_depth(depth: int) -> None:
    while _autocast_depth() > depth:  # or no later block would clear the cache of weights
        torch.autocast_decrement_nesting()


def _autocast(device_type: str) -> list[Mode]:
    return [
        (partial(torch.is_autocast_enabled, device_type), partial(torch.set_autocast_enabled, device_type)),
        (partial(torch.get_autocast_dtype, device_type), partial(torch.set_autocast_dtype, device_type)),
    ]


_saved_tensors_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


def thread_modes(device_types: set[str]) -> list[Mode]:
    """Return the modes that code can leave on a thread, but for grad mode, in the order in which to put them back."""
    return [
        (torch.is_inference_mode_enabled, _set_inference_mode),
        (torch._C._is_fwd_grad_enabled, torch._C._set_fwd_grad_enabled),
        (torch._C._is_multithreading_enabled, torch._C._set_multithreading_enabled),
        (torch._C._get_graph_executor_optimize, torch._C._set_graph_executor_optimize),
        (_function_modes, _set_function_modes),
        (torch._C._len_torch_dispatch_stack, _leave_dispatch_modes),
        (_saved_tensors_hooks, _leave_saved_tensors_hooks),
        (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        (_autocast_depth, _set_autocast_depth),
        *(mode for device_type in device_types for mode in _autocast(device_type)),
    ]
