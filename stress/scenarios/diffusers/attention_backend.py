"""Other threads get an attention_backend block's backend, and overlapping blocks leave one on."""

from diffusers.models.attention_dispatch import _AttentionBackendRegistry, attention_backend

from ftsafe.stress import Trial


def scenario(trial: Trial) -> None:
    def expect_active(name: str) -> None:
        trial.expect_equal(_AttentionBackendRegistry.get_active_backend()[0].value, name, "another backend is active")

    with trial.beside(lambda: attention_backend("_native_math"), lambda: expect_active("_native_math")):
        expect_active("native")
    trial.crossed(
        lambda: attention_backend("_native_math"),
        lambda: attention_backend("_native_flash"),
        lambda: expect_active("_native_math"),
        lambda: expect_active("_native_flash"),
    )
    expect_active("native")
