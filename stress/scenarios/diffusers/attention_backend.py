"""Overlapping attention_backend blocks get each other's backend, and leave one on."""

from diffusers.models.attention_dispatch import _AttentionBackendRegistry, attention_backend

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    def expect_active(name: str) -> None:
        trial.expect_equal(_AttentionBackendRegistry.get_active_backend()[0].value, name, "another backend is active")

    trial.crossed(
        lambda: attention_backend("_native_math"),
        lambda: attention_backend("_native_flash"),
        lambda: expect_active("_native_math"),
        lambda: expect_active("_native_flash"),
    )
    expect_active("native")
