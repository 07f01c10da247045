"""Plays openai-whisper's model, which needs numba. It has the shim's names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class MultiHeadAttention:
    use_sdpa = True


@contextmanager
def disable_sdpa() -> Iterator[None]:
    before, MultiHeadAttention.use_sdpa = MultiHeadAttention.use_sdpa, False
    yield
    MultiHeadAttention.use_sdpa = before


class Whisper(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.key = nn.Identity()

    def install_kv_cache_hooks(self, cache: list[Any]) -> Any:
        def install_hooks() -> Any:
            return self.key.register_forward_hook(lambda _, __, output: cache.append(output))

        return install_hooks()
