"""Models with different flash-attention implementations get each other's kernels. Stand-ins play the kernels."""

from threading import Thread
from typing import Any
from unittest import mock

from transformers import modeling_flash_attention_utils as flash

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    globals_set = ("_flash_fn", "_flash_varlen_fn", "_flash_with_kvcache_fn", "_pad_fn", "_unpad_fn")
    count = sum(hasattr(flash, name) for name in globals_set)
    others: list[Thread] = []

    def import_kernels(implementation: str, *args: Any, **kwargs: Any) -> Any:
        return [implementation, implementation] + [None] * (count - 2)

    def inspect_kernel(kernel: str) -> None:
        if kernel == "first" and not others:
            others.append(trial.interject(lambda: choose("second")))

    def choose(implementation: str) -> None:
        # transformers 4 keeps the first kernels unless told otherwise.
        options = {} if hasattr(flash, "_loaded_implementation") else {"force_import": True}
        kernels, _ = flash.lazy_import_flash_attention(implementation, **options)
        trial.expect_equal(kernels[0], implementation, "a model got another model's kernel")

    with mock.patch.multiple(flash, _lazy_imports=import_kernels, _lazy_define_process_function=inspect_kernel):
        choose("first")
        others[0].join()
