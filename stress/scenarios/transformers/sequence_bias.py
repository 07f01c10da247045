"""A bad-words processor that two threads use for the first time lets the banned token through."""

import torch
from transformers import NoBadWordsLogitsProcessor

from ftsafe.stress import Trial

BANNED = 3


def scenario(trial: Trial) -> None:
    def choose_token(processor: NoBadWordsLogitsProcessor) -> None:
        scores = processor(torch.tensor([[1, 2]]), torch.zeros(1, 8))
        trial.expect(scores[0, BANNED] == -torch.inf, "a banned token could be chosen")

    trial.explore(choose_token, choose_token, setup=lambda: NoBadWordsLogitsProcessor([[BANNED]]), schedules=150)
