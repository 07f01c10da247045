"""One thread's attention_backend block switches the kernel of every other thread."""

from diffusers.models import attention_dispatch

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._loading import check_switch


def scenario(trial: Trial) -> None:
    def uses_math_kernel() -> bool:
        backend, _ = attention_dispatch._AttentionBackendRegistry.get_active_backend()
        return bool(backend == "_native_math")

    check_switch(trial, lambda: attention_dispatch.attention_backend("_native_math"), uses_math_kernel, "that kernel")
