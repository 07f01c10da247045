"""One request's alignment changes the attention of all. A stand-in plays openai-whisper."""

from ftsafe.stress import Trial
from ftsafe.stress.scenarios.whisper._import import import_stand_in


def scenario(trial: Trial) -> None:
    module = import_stand_in(trial.folder)
    attention = module.MultiHeadAttention
    with trial.beside(
        module.disable_sdpa, lambda: trial.expect(not attention.use_sdpa, "the alignment has no weights")
    ):
        trial.expect(attention.use_sdpa, "a bystander lost fused attention")
    trial.expect(attention.use_sdpa, "fused attention stays off")
