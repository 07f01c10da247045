"""Embeddings, most of them inside a truncate block."""

from sentence_transformers import SentenceTransformer
from tiny import saved_llama, text

REQUESTS = 48


def set_up():
    model = SentenceTransformer(saved_llama(), device="cpu")

    def work(number):
        texts = [text(number + step, 20) for step in range(8)]
        if number % 4 == 0:
            return model.encode(texts)
        with model.truncate_embeddings(4 * (number % 4)):
            return model.encode(texts)

    work.model = model
    return work
