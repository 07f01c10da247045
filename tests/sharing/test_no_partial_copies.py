"""Shims that work on a copy of a library's object never do so with a subclass."""

import numpy as np
import pytest
import torch
import transformers

import ftsafe

pytestmark = pytest.mark.every_stack


def test_an_extractor_keeps_what_it_stores_and_is_not_finalized():
    closed = []

    class Counting(transformers.DiaFeatureExtractor):
        pads = 0

        def pad(self, *args, **kwargs):
            self.pads += 1
            return super().pad(*args, **kwargs)

        def __del__(self):
            closed.append(True)

    extractor = Counting()
    with ftsafe.patched(only="transformers.feature_size"):
        extractor(np.zeros(600, dtype=np.float32), sampling_rate=extractor.sampling_rate)
    assert (extractor.pads, closed) == (1, [])


def test_a_bias_processor_is_not_finalized():
    closed = []

    class Closing(transformers.SequenceBiasLogitsProcessor):
        def __del__(self):
            closed.append(True)

    processor = Closing([[[1], 2.0]])
    with ftsafe.patched(only="transformers.sequence_bias"):
        scores = processor(torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, 3))
    assert (scores.tolist(), closed) == ([[0, 2, 0]], [])
