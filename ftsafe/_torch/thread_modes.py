"""The quick ways to torch's per-thread modes. The public ones would be much of a pool task's cost."""

import torch

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
"""Leaves out mps."""
set_grad_enabled = torch._C._set_grad_enabled
