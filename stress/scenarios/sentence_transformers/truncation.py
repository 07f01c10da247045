"""One request's truncate block cuts another's embeddings."""

from sentence_transformers import SentenceTransformer

from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_llama
from ftsafe.stress.scenarios._sharing import word_tokenizer


def scenario(trial: Trial) -> None:
    tiny_llama().model.save_pretrained(trial.folder)
    word_tokenizer().save_pretrained(trial.folder)
    model = SentenceTransformer(str(trial.folder), device="cpu")
    block = getattr(model, "truncate_embeddings", None) or model.truncate_sentence_embeddings

    def width() -> int:
        return len(model.encode("quick fox"))

    full = width()
    with trial.beside(lambda: block(4), lambda: trial.expect_equal(width(), 4, "the block's own width is lost")):
        trial.expect_equal(width(), full, "a bystander's embedding was cut")
        with block(8):
            trial.expect_equal(width(), 8, "the second block's width is lost")
    trial.expect_equal(width(), full, "a width stayed on")
