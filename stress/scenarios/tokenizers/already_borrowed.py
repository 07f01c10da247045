"""Changing a tokenizer's truncation while another thread encodes with it raises "Already borrowed"."""

import tokenizers

from ftsafe.stress import Trial
from ftsafe.stress.scenarios._sharing import WORDS, word_backend


def scenario(trial: Trial) -> None:
    if tuple(map(int, tokenizers.__version__.split(".")[:2])) >= (0, 23):
        trial.skip("from 0.23 a Tokenizer has a lock of its own")
    backend, texts = word_backend(), [WORDS * 20] * 20
    alone = backend.encode(texts[0]).ids

    def use(number: int) -> None:
        if number:
            trial.expect(backend.encode_batch(texts)[0].ids == alone, "the ids differ")
        else:
            backend.enable_truncation(1000)

    trial.hammer(use, threads=2)
