"""What the scenarios do not show about the shims for the audit's findings: a lone thread gets stock's results."""

import numpy
import pytest
import torch

import ftsafe

pytestmark = pytest.mark.every_stack


def on_stock_and_shimmed(compute):
    stock = compute()
    with ftsafe.patched():
        return stock, compute()


def test_a_speech_processor_pads_labels_as_on_stock():
    from transformers import SpeechT5FeatureExtractor, SpeechT5Processor

    processor = object.__new__(SpeechT5Processor)  # its tokenizer needs sentencepiece, and is not used here
    processor.feature_extractor = SpeechT5FeatureExtractor(num_mel_bins=4)
    labels = [{"input_values": numpy.ones((length, 4), numpy.float32)} for length in (2, 3)]
    stock, shimmed = on_stock_and_shimmed(lambda: processor.pad(labels=labels, return_tensors="pt")["input_values"])
    assert torch.equal(stock, shimmed)


def test_no_lilt_layer_keeps_the_copy_of_its_config(shims):
    from transformers import LiltConfig, LiltModel

    config = LiltConfig(vocab_size=8, hidden_size=48, intermediate_size=16, num_attention_heads=2, num_hidden_layers=1)
    kept = [vars(module).values() for module in LiltModel(config).modules()]
    assert all(value is config for values in kept for value in values if isinstance(value, LiltConfig))


def test_a_sequence_bias_is_as_on_stock():
    from transformers import SequenceBiasLogitsProcessor

    def bias_twice():
        processor = SequenceBiasLogitsProcessor([[[3], 1.0], [[2, 5], -2.0]])
        return [processor(torch.tensor([[1, 2]]), torch.zeros(1, 8)).tolist() for _ in range(2)]

    stock, shimmed = on_stock_and_shimmed(bias_twice)
    assert stock == shimmed == [[[0, 0, 0, 1, 0, -2, 0, 0]]] * 2


def test_dora_caching_blocks_nest_and_outlive_the_shim():
    from peft import helpers

    if not hasattr(helpers, "DoraCaching"):
        pytest.skip("this version has no DoraCaching")
    with ftsafe.patched(only="peft.dora_caching"):
        block = helpers.DoraCaching()
        end = block.__exit__
        block.__enter__()
        with helpers.DoraCaching(False):
            assert not helpers.dora.ENABLE_DORA_CACHING
    assert helpers.dora.ENABLE_DORA_CACHING
    end(None, None, None)
    assert not helpers.dora.ENABLE_DORA_CACHING


def test_an_attention_backend_reaches_a_function_compiled_whole(shims):
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry, attention_backend

    def chosen(x):
        return x + (_AttentionBackendRegistry.get_active_backend()[0] == "_native_math")

    compiled = torch.compile(chosen, backend="eager", fullgraph=True)
    assert compiled(torch.zeros(())) == 0
    with attention_backend("_native_math"):
        assert compiled(torch.zeros(())) == 1
        with attention_backend("native"):
            assert compiled(torch.zeros(())) == 0
    assert compiled(torch.zeros(())) == 0
    with pytest.raises(ValueError, match="not registered"), attention_backend("no such backend"):
        pass
