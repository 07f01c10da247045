"""While one thread loads a model, a model built by another is left untied."""

from transformers import modeling_utils

from ftsafe.stress import Trial
from ftsafe.stress.models import unseeded_llama
from ftsafe.stress.scenarios._switches import check_switch


def scenario(trial: Trial) -> None:
    if not hasattr(getattr(modeling_utils, "init", None), "no_tie_weights"):
        trial.skip("this version has no no_tie_weights")

    def builds_untied() -> bool:
        model = unseeded_llama(tie_word_embeddings=True)
        return model.lm_head.weight is not model.model.embed_tokens.weight

    check_switch(trial, modeling_utils.init.no_tie_weights, builds_untied, "an untied head")
