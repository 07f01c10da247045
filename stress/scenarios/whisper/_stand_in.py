"""Plays openai-whisper's model, which needs numba. It has the shim's names."""

from typing import Any

from torch import nn


class Whisper(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.key = nn.Identity()

    def install_kv_cache_hooks(self, cache: list[Any]) -> Any:
        def install_hooks() -> Any:
            return self.key.register_forward_hook(lambda _, __, output: cache.append(output))

        return install_hooks()
