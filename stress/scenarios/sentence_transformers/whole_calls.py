"""A swap of the weights lands between two batches of one encode()."""

from threading import Thread

import torch
from sentence_transformers import SentenceTransformer

import ftsafe
from ftsafe.stress import Trial
from ftsafe.stress.models import tiny_llama
from ftsafe.stress.scenarios._sharing import word_tokenizer


def scenario(trial: Trial) -> None:
    tiny_llama().model.save_pretrained(trial.folder)
    word_tokenizer().save_pretrained(trial.folder)
    model, texts = SentenceTransformer(str(trial.folder), device="cpu"), ["quick fox", "lazy dog", "a dog"]
    before = model.encode(texts, batch_size=1, convert_to_tensor=True)
    swaps: list[Thread] = []

    def swap() -> None:
        with trial.opt_in(lambda: ftsafe.exclusive(model)):
            model.load_state_dict({name: torch.rand_like(weight) for name, weight in model.state_dict().items()})

    def after_a_batch(*_: object) -> None:
        hook.remove()
        swaps.append(trial.interject(swap))

    hook = model[1].register_forward_hook(after_a_batch)
    trial.expect_equal(model.encode(texts, batch_size=1, convert_to_tensor=True), before, "a batch had the new weights")
    swaps[0].join()
    trial.expect(not torch.equal(model.encode(texts, convert_to_tensor=True), before), "the swap never happened")
