"""Plays DeepSpeed's partition_parameters, which needs a launcher and a compiler. It has the shim's names."""

from typing import Any

import torch

_orig_torch_ones = torch.ones
open_blocks: list[object] = []


class InsertPostInitMethodToModuleSubClasses:
    enabled = True

    def __init__(self, dtype: Any) -> None:
        self.dtype, self.constructor = dtype, torch.nn.Linear.__init__

    def __enter__(self) -> None:
        if not open_blocks:
            self.patch_init_and_builtins()
        open_blocks.append(self)

    def __exit__(self, *exc_info: object) -> None:
        open_blocks.remove(self)
        if not open_blocks:
            self.unpatch_init_and_builtins()

    def patch_init_and_builtins(self) -> None:
        def build_and_partition(layer: Any, *args: Any) -> None:
            self.constructor(layer, *args)
            layer.weight.data = torch.empty(0)

        torch.nn.Linear.__init__ = build_and_partition
        self._add_tensor_creation_wrappers()

    def unpatch_init_and_builtins(self) -> None:
        torch.nn.Linear.__init__ = self.constructor
        self._remove_tensor_creation_wrappers()

    def _add_tensor_creation_wrappers(self) -> None:
        torch.ones = lambda *size: _orig_torch_ones(*size, dtype=self.dtype)

    def _remove_tensor_creation_wrappers(self) -> None:
        torch.ones = _orig_torch_ones
